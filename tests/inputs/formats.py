"""The same records, written by each format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys

import pyarrow as pa
import pyarrow.parquet as pq

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def parquet(records):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=2)
    return sink.getvalue()


def arrow(records, new=pa.ipc.new_file):
    sink, data = io.BytesIO(), pa.Table.from_pylist(records)
    with new(sink, data.schema) as writer:
        writer.write_table(data, max_chunksize=2)
    return sink.getvalue()


def wiki_pages(records):
    return "".join(
        f'<doc id="{r["id"]}" url="?{r["id"]}" title="T">\n{r["text"]}\n\n</doc>\n' for r in records
    ).encode()


TEXTUAL = {
    "a.jsonl": jsonl,
    "one-line.json": lambda records: json.dumps(records).encode(),
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False).encode(),
    "objects.json": lambda records: "\n".join(json.dumps(record, indent=2) for record in records).encode(),
    "a.csv": table,
    "semicolons.csv": lambda records: table(records, ";"),
    "a.tsv": lambda records: table(records, "\t"),
    "wiki_00": wiki_pages,
}
WRITERS = {
    **TEXTUAL,
    "a.parquet": parquet,
    "file.arrow": arrow,
    "stream.arrow": lambda records: arrow(records, pa.ipc.new_stream),
}
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
