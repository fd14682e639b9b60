# The three phases of modernbert.yaml, small enough to take seconds on a CPU.
#
#   maskloom build "web/*.jsonl" -o web.corpus --train-tokenizer bpe --vocab-size 2000
#   maskloom plan --config examples/modernbert-toy.yaml
#   maskloom train --config examples/modernbert-toy.yaml -o run
model:
  type: modernbert
  hidden_size: 32
  intermediate_size: 48
  num_hidden_layers: 2
  num_attention_heads: 2
  local_attention: 16
  max_position_embeddings: 128
train:
  optimizer: adamw
  learning_rate: [8e-3, 3e-3, 3e-3]
  warmup_steps: 2
  schedule: wsd
  decay_share: 0.125 # the third phase
data: web.corpus
rows: {kind: sentences, pack: true}
objective: {rate: 0.3}
stages:
  - tokens: 5K
    seq_len: 32
    batch_size: {start: 4, end: 8, over_rows: 32}
  - tokens: 2K
    seq_len: 128
    batch_size: 2
  - tokens: 1K
    seq_len: 128
    batch_size: 2
