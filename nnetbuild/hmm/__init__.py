"""Internal. Topologies, transition models and the GMM that bootstraps alignments."""
