# DeepSpeech2 on AN4, with CTC over characters. recipes/an4/run.sh prepares $work/corpus and runs this.
# The settings were chosen on held-out training speakers.
net: deepspeech2.xconfig
threads: 1  # The least CPU time. More threads shorten the wait.

data:
  train: $work/corpus/train.jsonl
  test: $work/corpus/test.jsonl
  lexicon: $work/corpus/lexicon.txt  # Optional. It limits the words, which CTC spells out.
  lm: $work/corpus/lm.arpa

features:
  num_mel_bins: 40
  high_freq: -400

perturb:
  speeds: [0.9, 1, 1.1]

train:
  objective: ctc
  frame_subsampling_factor: 3
  epochs: 10
  minibatch_size: 16
  shortest_first: true
  frequency_warp: 1.5
  frequency_mask: 6
  learning_rate: 0.004

decode:
  acoustic_scale: 1.5

score:
  same_words: [O=OH]  # As for the other models.
