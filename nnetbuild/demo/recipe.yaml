# The demo: a small 3D CNN + TDNN on synthetic connected digits. docs/recipes.md lists every key.
note: synthetic speech
net: net.config

data:
  train: corpus/train
  test: corpus/test
  lexicon: corpus/lexicon.txt
  lm: corpus/lm.arpa

features:
  num_mel_bins: 24

perturb:
  volume: true

gmm:
  iterations: 12
  gaussians_per_pdf: 4

train:
  epochs: 4
  chunk_width: 48
  label_stride: 3
  minibatch_size: 16
  held_out_fraction: 0.1

decode:
  acoustic_scale: 0.3
