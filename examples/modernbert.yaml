# ModernBERT-base's three phases at their published size, for 8 GPUs. modernbert-toy.yaml is the same in small.
#
#   maskloom build "web/*.jsonl" -o web.corpus --tokenizer answerdotai/ModernBERT-base
#   maskloom plan --config examples/modernbert.yaml world_size=8
#   accelerate launch -m maskloom train --config examples/modernbert.yaml -o run
#
# The original differs in four ways. It used StableAdamW, decayed as 1 - sqrt(x), changed its mix of data between
# phases, and had a global rotary base of 10,000 in the first phase.
model: answerdotai/ModernBERT-base
train:
  from_scratch: true
  optimizer: adamw
  learning_rate: [8e-4, 3e-4, 3e-4]
  warmup_steps: 3800 # 3B tokens
  schedule: wsd
  decay_share: 0.0248 # the third phase
  grad_accum_steps: 6 # so a full step has 4.7M tokens
data: web.corpus
rows: {kind: sentences, pack: true}
objective: {rate: 0.3}
stages:
  - tokens: 1719B # short rows, in a batch that grows for the first 50B tokens
    seq_len: 1024
    batch_size: {start: 16, end: 96, over_rows: 49000000}
  - tokens: 250B # long rows, at a lower rate
    seq_len: 8192
    batch_size: 12
  - tokens: 50B # the decay
    seq_len: 8192
    batch_size: 12
