"""Internal. Lexicon, grammar, and the graphs for alignment and decoding."""
