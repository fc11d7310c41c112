"""Internal. The lang directory, and the graphs for decoding, alignment and LF-MMI."""
