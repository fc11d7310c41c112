# A TDNN-F on AN4, with LF-MMI. recipes/an4/run.sh prepares $work/corpus and runs this.
# The settings were chosen on held-out training speakers.
net: tdnnf_chain.xconfig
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

tree:
  leaves: 400

train:
  objective: lfmmi
  phone_lm_order: 1  # AN4's word LM is uniform, so the network must learn which words are likely.
  epochs: 6
  chunk_width: 1000  # Whole utterances.
  minibatch_size: 16
  learning_rate: 0.004
  frequency_warp: 1.5
  frequency_mask: 6
  held_out_fraction: 0  # To tune, set 0.2 and read held_out_wer.

score:
  same_words: [O=OH]  # They have the same pronunciation and probability, so they tie exactly.
