"""Compiled algorithms on graphs that are held as arrays, for those of many millions of arcs.

They need a fraction of the time and the memory of OpenFst's, which has an object for each state.
"""
