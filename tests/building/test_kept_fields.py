"""`keep`: fields of the records become columns."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

import maskloom as ml
from tests import toy

KEEP = ["lang", "meta.quality", "safe"]
RECORDS = [
    {
        "text": f"w{5 + n % 200} w{5 + n // 200}",
        "lang": ["en", "nan", None, "007"][n % 4],
        "meta": {"quality": n / 8 if n % 5 else None},
        "safe": n % 3 == 0,
    }
    for n in range(600)
]


def build(inputs, folder, **options):
    return ml.build(inputs, folder, tokenizer=toy.tokenizer(), **{"keep": KEEP, "workers": 1, **options})


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def columns(corpus):
    return [[None if value != value else value for value in corpus.column(name).tolist()] for name in KEEP]


def expected(records=RECORDS):
    return [
        [record["lang"] for record in records],
        [record["meta"]["quality"] for record in records],
        [record["safe"] for record in records],
    ]


def saved_as(kind, path):
    if kind == "csv":
        with open(path, "w", newline="") as file:
            rows = [
                (each["text"], each["lang"], "NA" if (q := each["meta"]["quality"]) is None else q, each["safe"])
                for each in RECORDS
            ]
            csv.writer(file).writerows([("text", *KEEP), *rows])
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path)
    elif kind == "json":
        path.write_text(json.dumps(RECORDS, indent=1))
    else:
        lines(path, [{**each, "unused": "x" * 300_000 * (n == 7)} for n, each in enumerate(RECORDS)])
    return path


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "memory"])
def test_every_kind_of_input_gives_the_same_columns(kind, tmp_path):
    corpus = build(RECORDS if kind == "memory" else saved_as(kind, tmp_path / f"a.{kind}"), tmp_path / "c")
    assert columns(corpus) == expected()
    assert corpus.digest == build(RECORDS, tmp_path / "plain", keep=[]).digest


def test_columns_follow_their_documents_through_skips_duplicates_shards_append_and_merge(tmp_path):
    noisy = [*RECORDS[:300], {"text": "", "lang": "x"}, {"text": "w9", "lang": ["x"]}, {**RECORDS[0], "lang": "x"}]
    with pytest.warns(ml.DataWarning, match="1 bad record"):
        first = build(noisy, tmp_path / "a", on_error="skip", dedupe=True, shard_tokens=90)
    second = build(RECORDS[300:], tmp_path / "b", keep=KEEP[::-1])
    merged = ml.merge([first, second], tmp_path / "merged")
    appended = build(RECORDS[300:], tmp_path / "a", append=True)
    assert columns(merged) == columns(appended) == expected()
    assert merged.manifest["shards"] == appended.manifest["shards"]


def test_keep_is_part_of_a_builds_identity_only_where_it_is_set(tmp_path):
    assert build(RECORDS, tmp_path / "plain", keep=[]).manifest["builds"][0]["settings"]["keep"] == []
    assert build(RECORDS, tmp_path / "c").manifest == build(RECORDS, tmp_path / "c").manifest
    for keep in ([], ["lang"]):
        with pytest.raises(ml.DataError, match=r"built with keep=\['lang', "):
            build(RECORDS, tmp_path / "c", keep=keep)
        with pytest.raises(ml.OptionError, match="Build all with the same"):
            build(RECORDS[:3], tmp_path / "c", keep=keep, append=True)
    with pytest.raises(ml.OptionError, match="Build all with the same"):
        ml.merge([tmp_path / "c", tmp_path / "plain"], tmp_path / "merged")


def test_mixed_kinds_are_named_by_file_and_line(tmp_path):
    first, second = (
        lines(tmp_path / "a.jsonl", RECORDS[1:5]),
        lines(tmp_path / "b.jsonl", [RECORDS[2], {"text": "w7", "lang": 3}]),
    )
    with pytest.raises(
        ml.InputError, match=r"b\.jsonl:2: the kept field 'lang' is a number, but a string in .*a\.jsonl:1"
    ):
        build([first, second], tmp_path / "c", on_error="skip")
    build(first, tmp_path / "c")
    with pytest.raises(ml.InputError, match=r"b\.jsonl:2: .* in the corpus so far"):
        build(second, tmp_path / "c", append=True)
    build([{**RECORDS[1], "lang": 3}], tmp_path / "numbers")
    with pytest.raises(ml.OptionError, match="holds numbers, and another"):
        ml.merge([tmp_path / "c", tmp_path / "numbers"], tmp_path / "merged")


def test_cells_are_numbers_only_if_all_of_them_are(tmp_path):
    (tmp_path / "a.csv").write_text("text,code\nw5,12\nw6,12a\nw7,\n")
    assert build(tmp_path / "a.csv", tmp_path / "c", keep=["code"]).column("code").tolist() == ["12", "12a", None]


def test_what_cannot_be_kept_is_refused_or_reported(tmp_path):
    with pytest.raises(ml.OptionError, match="'tokens' of its own"):
        build(RECORDS, tmp_path / "c", keep=["tokens"])
    for value, said in ((2**60, "past 2\\^53"), ({"a": 1}, "a record")):
        with pytest.raises(ml.InputError, match=f"record 1: its 'lang' is {said}"):
            build([{"text": "w5", "lang": value}], tmp_path / "c")
    with pytest.warns(ml.DataWarning, match="no record has a value for 'lnag'"):
        build(RECORDS, tmp_path / "c", keep=["lnag"])


@pytest.mark.parametrize("name", ["column-0.npy", "column-0.json"])
def test_a_damaged_column_is_never_read(name, tmp_path):
    (path,) = build(RECORDS, tmp_path / "c").path.glob(f"shards/*/{name}")
    path.write_bytes(path.read_bytes()[:-3] + b"x" + path.read_bytes()[-2:])
    with pytest.raises(ml.DataError, match=name):
        ml.open(tmp_path / "c").column("lang")
