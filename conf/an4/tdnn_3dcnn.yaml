net: tdnn_3dcnn.config
threads: 1
data:
  train: $work/corpus/train
  test: $work/corpus/test
  lexicon: $work/corpus/lexicon.txt
  lm: $work/corpus/lm.arpa
features:
  num_mel_bins: 40
  high_freq: -400
perturb:
  speeds: [0.9, 1, 1.1]
  volume: true
train:
  chunk_width: 48
  label_stride: 3
  minibatch_size: 32
  held_out_fraction: 0.2
score:
  same_words: [O=OH]
