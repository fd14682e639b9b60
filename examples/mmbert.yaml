# A run in the manner of mmBERT, at toy size: many languages in three stages.
#
#   maskloom build "web/*.jsonl" -o web.corpus --tokenizer google-bert/bert-base-multilingual-cased --keep lang
#   maskloom plan --config examples/mmbert.yaml
#   maskloom train google-bert/bert-base-multilingual-cased --from-scratch --config examples/mmbert.yaml -o run
#
# From stage to stage the exponent falls, so small languages get more of the tokens, and the mask rate falls too.
data:
  path: web.corpus
  where: {tokens: {min: 8}}
  mix_by: {column: lang}
rows: {kind: sentences, pack: true}
stages:
  - tokens: 12K
    seq_len: 64
    batch_size: {start: 4, end: 16, over_rows: 100}
    objective: {rate: 0.3}
    exponent: 0.7
  - tokens: 4K
    seq_len: 64
    batch_size: 16
    objective: {rate: 0.15}
    exponent: 0.5
  - tokens: 4K
    seq_len: 256
    batch_size: 4
    objective: {rate: 0.05}
    exponent: 0.3
