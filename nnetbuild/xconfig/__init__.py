"""Kaldi's xconfig: one line for each layer, expanded to config lines.

`expansion.expand` looks up each line's type in `registry`, and calls that type's function in
`layers/` with the line's options and a `builder.LayerBuilder`, which writes the config lines.
"""
