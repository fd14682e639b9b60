data:
  by: rows
  mix:
    long:
      path: /tmp/defaults/long
      split:
      - fraction: 0.015259824249936662
        seed: 0
        side: train
      weight: 1.0
    short:
      path: /tmp/defaults/short
      split:
      - fraction: 0.02821622343703001
        seed: 0
        side: train
      weight: 1.0
objective:
  kind: causal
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
