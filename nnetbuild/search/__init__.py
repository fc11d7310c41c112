"""Internal. Beam search through a graph, lattices, word times and scoring.

Start at `decoder.py`. A graph is anything that implements `graph.SearchGraph`.

A search gives a `Lattice` of the graph's states, `determinization.py` makes a `WordLattice` of
that, and `rescoring.py` changes its language model.
"""
