"""Reading TFRecord against tf.data, exporting, and the other formats. Records are 128 tokens with 20 slots."""

import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import maskloom as ml
from benchmarks.harness import Figure, Result, race

TENSORFLOW = Path(__file__).parent.parent / ".venv-interop" / "bin" / "python"
BATCH = 256
UNIT = "records/CPU-s"

# For each line of input, reads the files once and prints its rate. Starting TensorFlow is not counted.
TF_DATA = f"""
import sys, time
import tensorflow as tf

widths = dict(input_ids=128, input_mask=128, segment_ids=128, masked_lm_positions=20, masked_lm_ids=20)
features = {{name: tf.io.FixedLenFeature([width], tf.int64) for name, width in widths.items()}}
features["masked_lm_weights"] = tf.io.FixedLenFeature([20], tf.float32)
features["next_sentence_labels"] = tf.io.FixedLenFeature([1], tf.int64)
batches = tf.data.TFRecordDataset(sys.argv[1:]).batch({BATCH}, drop_remainder=True)
batches = batches.map(lambda records: tf.io.parse_example(records, features)).prefetch(2)
for _ in sys.stdin:
    start = time.process_time()
    count = sum(batch["input_ids"].shape[0] for batch in batches)
    print(count / (time.process_time() - start), flush=True)
"""

# Mapped files are the system's to evict, so only anonymous memory counts.
MEMORY = f"""
import re, sys
import maskloom as ml

peak = 0
for step, batch in enumerate(ml.Loader(ml.open(sys.argv[1]), batch_size={BATCH}, layout="bert")):
    if step % 16 == 0:
        peak = max(peak, int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
print(peak / 1024)
"""


@contextmanager
def tf_data(files):
    if not TENSORFLOW.exists():
        sys.exit("the tf.data baseline needs TensorFlow: run `make .venv-interop/tensorflow`")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([TENSORFLOW, "-c", TF_DATA, *files], text=True, **pipes) as process:

        def rate():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield rate


def reading(records, epochs=1, **options):
    loader = ml.Loader(records, batch_size=BATCH, layout="bert", **options)
    return lambda: sum(len(batch["input_ids"]) for _ in range(epochs) for batch in loader)


def against_tf_data(bench, files):
    many = ml.export(ml.Loader(ml.open(files), shuffle=False), bench.scratch / "many", rows_per_file=128).files
    ours = {
        "TFRecord, shuffled, CRCs on": reading(ml.open(files), 3),
        f"the same from {len(many):,} files": reading(ml.open(many), 3),
        "the same, masked anew": reading(ml.open(files), 3, objective=ml.MLM()),
    }
    samples = {name: [] for name in (*ours, "tf.data")}
    with tf_data(files) as tf_rate:
        for _ in range(1 + 3 * bench.rounds):
            for name, figure in race(ours, 1, warm_up=False).items():
                samples[name] += figure.samples
            samples["tf.data"].append(tf_rate())
    baseline = {"baseline_name": "tf.data in order", "baseline": Figure(samples["tf.data"][1:])}
    for name, target in zip(ours, (3, None, None), strict=True):
        yield Result(name=name, unit=UNIT, ours=Figure(samples[name][1:]), at_least=target, **baseline)


def memory(folder):
    """Of a second run: the first may compile a kernel, which takes tens of megabytes."""
    peaks = [float(subprocess.check_output([sys.executable, "-c", MEMORY, folder])) for _ in range(2)]
    return Figure(peaks[1:])


def run(bench):
    pairs, tenth = ml.Loader(bench.corpus, 128, rows=ml.Pairs()), bench.corpus.split(0.1)[1]
    loaders = {
        "tfrecord": pairs,
        "hdf5": pairs,
        "raw": ml.Loader(bench.corpus, 128, rows=ml.Chunks()),
        "jsonl": ml.Loader(tenth, 128, rows=ml.Pairs()),
    }
    folder = bench.scratch / "exports"

    def exporting(format):
        return lambda: ml.export(loaders[format], folder / format, format).counts["rows"]

    formats = list(loaders)
    for format, figure in race({format: exporting(format) for format in formats}, bench.rounds).items():
        yield Result(
            name=f"export to {format}", unit=UNIT, ours=figure, at_least=50_000 if format == "tfrecord" else None
        )

    yield from against_tf_data(bench, sorted((folder / "tfrecord").glob("*.tfrecord")))

    readers = {format: reading(ml.open(folder / format)) for format in formats[1:]}
    for format, figure in race(readers, bench.rounds).items():
        yield Result(name=f"{format}, shuffled", unit=UNIT, ours=figure)

    if sys.platform == "linux":
        ml.export(pairs, folder / "large", epochs=8, rows_per_file=8 * pairs.num_rows)
        yield Result(
            name="memory, reading a TFRecord file 8 times as large",
            unit="MiB",
            ours=memory(folder / "large"),
            baseline_name="the small file",
            baseline=memory(folder / "tfrecord"),
            at_most=1.1,
        )
    shutil.rmtree(folder)
