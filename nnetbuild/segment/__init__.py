"""Cutting long recordings into utterances, by transcripts that have no times and may be wrong."""
