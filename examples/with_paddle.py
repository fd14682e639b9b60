"""A Paddle static graph, fed from BERT's TFRecords.

python examples/with_paddle.py FOLDER [--steps N] [--records GLOB]    # without records, it writes some first
"""

import argparse
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import paddle
from paddle.nn.functional import cross_entropy

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--records", help="TFRecords in the vocabulary of bert-base-uncased")
options = parser.parse_args()
TOKENIZER, WIDTH = "google-bert/bert-base-uncased", 16

records = options.records or options.folder / "records"
if not options.records and not records.exists():
    corpus = ml.build(list(topics.values()), options.folder / "corpus", tokenizer=TOKENIZER)
    ml.export(ml.Loader(corpus, seq_len=64, rows=ml.Pairs()), records, format="tfrecord")

layout = ml.layouts.Static()
loader = ml.Loader(ml.open(records, tokenizer=TOKENIZER), batch_size=8, layout=layout, last="wrap")

paddle.seed(0)
paddle.enable_static()
program, startup = paddle.static.Program(), paddle.static.Program()
with paddle.static.program_guard(program, startup):
    inputs = layout.placeholders(loader)
    sizes = {"input_ids": loader.tokenizer.vocab_size, "segment_ids": 2, "position_ids": loader.seq_len}
    hidden = paddle.add_n([paddle.nn.Embedding(size, WIDTH)(inputs[name]) for name, size in sizes.items()])
    hidden = paddle.nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0)(hidden, inputs["input_mask"])

    at_targets = paddle.gather(hidden.reshape([-1, WIDTH]), inputs["masked_lm_positions"])
    logits = paddle.nn.Linear(WIDTH, sizes["input_ids"])(at_targets)
    loss = cross_entropy(logits, inputs["masked_lm_labels"], ignore_index=layout.ignore_index)
    pair_logits = paddle.nn.Linear(WIDTH, 2)(hidden[:, 0])
    loss += cross_entropy(pair_logits, inputs["next_sentence_labels"], ignore_index=layout.ignore_index)
    paddle.optimizer.Adam(learning_rate=0.02).minimize(loss)

executor = paddle.static.Executor()
executor.run(startup)
losses = [float(executor.run(program, feed=batch, fetch_list=[loss])[0]) for batch in islice(loader, options.steps)]
print(f"loss {losses[0]:.3f} at first, and {losses[-1]:.3f} after {len(losses)} steps")
