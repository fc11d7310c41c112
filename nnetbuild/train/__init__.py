"""Internal. Training a network, and the GMM and the tree that come before it.

`job.py` sets a network's training up, and `loop.py` takes its steps.
"""
