"""Real TensorFlow, in its own environment: `make interop`."""

import subprocess

import numpy as np
import pytest

import maskloom as ml
from tests.formats.support import whole
from tests.support import BERT, PROSE, ROOT

pytestmark = pytest.mark.interop

# Reads the files as Google's run_pretraining.py does, and writes them again with TensorFlow's own writer.
SCRIPT = """
import sys
import numpy as np
import tensorflow as tf

widths = dict(input_ids=512, input_mask=512, segment_ids=512, masked_lm_positions=77, masked_lm_ids=77)
features = {name: tf.io.FixedLenFeature([width], tf.int64) for name, width in widths.items()}
features["masked_lm_weights"] = tf.io.FixedLenFeature([77], tf.float32)
features["next_sentence_labels"] = tf.io.FixedLenFeature([1], tf.int64)
records = tf.data.TFRecordDataset(sys.argv[1:])
rows = list(records.map(lambda record: tf.io.parse_single_example(record, features)).as_numpy_iterator())
np.savez("read.npz", **{name: np.stack([row[name] for row in rows]) for name in features})
for compression in ("", "GZIP", "ZLIB"):
    with tf.io.TFRecordWriter(f"again{compression}", compression) as writer:
        for record in records.as_numpy_iterator():
            writer.write(tf.train.Example.FromString(record).SerializeToString())
"""


def test_tensorflow_reads_our_records_and_we_read_its(tmp_path):
    corpus = ml.build(PROSE, tmp_path / "corpus", tokenizer=BERT, workers=1)
    loader = ml.Loader(corpus, 512, rows=ml.Pairs())
    expected = ml.Loader(corpus, 512, loader.num_rows, rows=ml.Pairs(), layout="bert").batch_at(0)
    files = ml.export(loader, tmp_path / "out", rows_per_file=100).files
    subprocess.run([ROOT / ".venv-interop/bin/python", "-c", SCRIPT, *files], cwd=tmp_path, check=True)
    with np.load(tmp_path / "read.npz") as read:
        for found in (read, *(whole(ml.open(tmp_path / f"again{kind}")) for kind in ("", "GZIP", "ZLIB"))):
            for name, values in expected.items():
                np.testing.assert_array_equal(found[name], values, strict=True)
