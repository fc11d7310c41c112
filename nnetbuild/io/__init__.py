"""Internal. Kaldi's tokens, tables and FST files, text files, and atomic writes."""
