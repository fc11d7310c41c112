"""Adapting a finished model directory to a user's audio, text and words."""
