"""Internal. Learning from a lexicon how its language's words are said: graphemes to phonemes."""
