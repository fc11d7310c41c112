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
  speeds: [0.85, 1, 1.15]
  volume: true

gmm:
  iterations: 12
  gaussians_per_pdf: 4

train:
  epochs: 2
  chunk_width: 48
  label_stride: 3
  minibatch_size: 16
  learning_rate: 0.005
  frequency_mask: 6
  held_out_fraction: 0.1

decode:
  acoustic_scale: 0.3
