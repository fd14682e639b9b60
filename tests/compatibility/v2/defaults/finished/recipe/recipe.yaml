data:
  path: /tmp/defaults/finished/corpus
  split:
  - fraction: 0.0424799372615049
    seed: 0
    side: train
objective:
  all_occurrences: false
  count: exact
  kind: mlm
  mask_share: 0.8
  max_predictions: null
  max_span: 10
  next_token: false
  power: 1.0
  random_share: 0.1
  rate: 0.15
  span_p: 0.2
  unit: token
  word_weights: null
rows:
  kind: sentences
  max_per_row: 32
  min_tokens: 1
  pack: true
  short_prob: 0.0
seed: 0
seq_len: 32
shuffle: true
shuffle_window: 1024
stages: null
