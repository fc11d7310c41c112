# A CNN-TDNN-F on Mini LibriSpeech, with LF-MMI. recipes/mini_librispeech/run.sh links $work/corpus
# and runs this. The settings were chosen on held-out training speakers.
net: cnn_tdnnf.xconfig
threads: 1  # The least CPU time. More threads shorten the wait.
estimate_pronunciations: true

data:
  train: $work/corpus/LibriSpeech/train-clean-5
  test: $work/corpus/LibriSpeech/dev-clean-2
  lexicon: $work/corpus/librispeech-lexicon.txt
  lm: $work/corpus/lm_tgsmall.arpa.gz
  rescore_lm: $work/corpus/lm_tglarge.arpa.gz

features:
  num_mel_bins: 40
  high_freq: -400

perturb:
  speeds: [0.9, 1, 1.1]

lang:
  oov: <UNK>
  oov_phone: SPN
  share_stress: true

gmm:
  leaves: 1500

tree:
  leaves: 1000

train:
  objective: lfmmi
  precision: auto
  epochs: 7
  learning_rate: 0.0025
  final_learning_rate: 0.00015
  norm_means: false  # So that the model can stream. Colouring makes up for it.
  colouring: 1
  frequency_warp: 1.5
  frequency_mask: 7
  time_mask: 8
  held_out_fraction: 0  # To tune, set 0.1 and read held_out_wer.

graph:
  keep_oov: false  # In a language model that makes <UNK> likely, it swallows whole phrases.

decode:
  acoustic_scale: 1.1
  word_ins_penalty: 0.5

outputs:
  lattices: true
  ctm: true
