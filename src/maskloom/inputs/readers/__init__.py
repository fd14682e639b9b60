"""One file for each input format: file ─ `InputFormat.chunks` ─▶ input chunks ─ `InputChunk.documents` ─▶ documents."""

FORMATS = {
    "wikiextractor": "wikiextractor:WIKIEXTRACTOR",
    "fasta": "fasta:FASTA",
    "json": "json_arrays:JSON_ARRAYS",
    "jsonl": "json_lines:JSON_LINES",
    "parquet": "arrow_tables:PARQUET",
    "arrow": "arrow_tables:ARROW",
    "csv": "tables.csv_tables:CSV",
    "tsv": "tables.csv_tables:TSV",
    "tsv-unquoted": "tables.csv_tables:TSV_UNQUOTED",
    "text": "plain_text:PLAIN_TEXT",
    "mds": "mds:MDS",
    "ids": "flat_ids:FLAT_IDS",
}
"""Each `--format`, and where it is defined, so that `--help` imports none. If two recognise a file, the first wins."""
