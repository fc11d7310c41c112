"""Internal. Beam search through a graph, lattices, word times and scoring.

Start at `decoder.py`. A graph is anything that implements `graph.SearchGraph`.
"""
