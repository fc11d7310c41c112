"""The lattice-free MMI loss of Povey et al. (2016), which Kaldi calls chain."""
