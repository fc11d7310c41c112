"""Reading a tree and a lexicon back out of the decoding graph that was built from them."""
