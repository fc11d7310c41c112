"""Internal. Topologies, trees, transition models, and the GMM that bootstraps alignments."""
