# A 3D CNN + TDNN on AN4, with cross-entropy. recipes/an4/run.sh prepares $work/corpus and runs this.
# The settings were chosen on held-out training speakers.
net: tdnn_3dcnn.config
threads: 1  # The least CPU time. More threads shorten the wait.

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

gmm:
  position_frames: 300

train:
  epochs: 4
  chunk_width: 48
  label_stride: 3
  minibatch_size: 32
  learning_rate: 0.005

decode:
  acoustic_scale: 0.2  # Pdfs without phonetic context give flatter scores than Kaldi's 0.1 suits.

score:
  same_words: [O=OH]  # They have the same pronunciation and probability, so they tie exactly.
