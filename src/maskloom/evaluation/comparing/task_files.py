"""Reads the texts, labelled examples and pairs that models are compared on, with the build's readers."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from maskloom.corpus import Corpus
from maskloom.corpus.stored import is_corpus
from maskloom.errors import InputError, OptionError
from maskloom.evaluation.comparing.compare_options import CompareOptions
from maskloom.inputs.fields import Kept
from maskloom.inputs.find_inputs import find_inputs
from maskloom.inputs.reading import BadRecord, Reading, skip_or_fail

_CHUNK_BYTES = 1 << 20
_WHOLE = re.compile(r"[-+]?\d+\.0*")
_DECIMAL = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+")
_NUMBER = re.compile(r"[-+]?\d+|true|false")
_NO_NUMBER = re.compile(r"n/?a|nan|null|none|[-+]?inf(inity)?|[-?.]", re.I)
"""Among numbers, these are missing values. Among names, "none" is a class like any other."""
_SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NAME|NULL|NUM|REF|VALUE)[!?])")


class LabelledText(NamedTuple):
    text: str
    label: str


def texts(data: object, options: CompareOptions, skips: list[object]) -> Iterator[str]:
    for source in data[:10] if isinstance(data, list | tuple) else [data]:
        is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)
        if isinstance(source, Corpus) or (is_folder and is_corpus(str(source))):
            raise OptionError(f"{source}: is a corpus, which holds one tokenizer's tokens. Give the text itself.")
    reading = _reading(options, options.text_field, document_per=options.document_per)
    return (text for text, _ in _records(data, reading, {}, skips))


def pairs(data: object, options: CompareOptions, skips: list[object]) -> list[tuple[str, str]]:
    reading = _reading(options, options.good_field, keep=options.bad_field)
    records = _records(data, reading, {"--text-field": "--good-field", "--keep": "--bad-field"}, skips)
    found = [(good, bad.decode() if isinstance(bad, bytes) else str(bad)) for good, bad in records]
    if not found:
        raise InputError("--pairs: there are no pairs in it. Check the path.")
    return found


def labelled(data: object, options: CompareOptions, name: str, skips: list[object]) -> list[LabelledText]:
    reading = _reading(options, options.example_field or options.text_field or "text", keep=options.label_field)
    records = list(_records(data, reading, {"--text-field": "--example-field", "--keep": "--label-field"}, skips))
    examples = [LabelledText(text, _class_of(label)) for text, label in records]
    missing = _missing_among({example.label for example in examples})
    unlabelled = [example for example in examples if example.label in missing]
    if unlabelled and options.on_error != "skip":
        raise InputError(
            f"{name}: the label is missing in {len(unlabelled):,} of its examples. The first has "
            f"{unlabelled[0].label!r}, and the text {unlabelled[0].text[:60]!r}. Label them, or give --on-error skip."
        )
    skips += unlabelled
    examples = [example for example in examples if example.label not in missing]
    classes = {example.label for example in examples}
    if not classes:
        raise InputError(f"{name}: there are no examples in it. Check the path.")
    if classes == {"-1"}:
        raise InputError(
            f"{name}: every label is -1, which is how datasets hide a test set's answers. Give the validation split "
            "as --test-labels, or leave that out, and a fifth of --labels is held out."
        )
    decimals = sorted(filter(_DECIMAL.fullmatch, classes))
    are_codes = isinstance(records[0][1], str) and 4 * len(classes) <= len(records)  # as "250.01" is in medicine
    if decimals and not are_codes and all(_DECIMAL.fullmatch(each) or each.lstrip("-").isdigit() for each in classes):
        raise InputError(
            f"{name}: {options.label_field!r} holds decimal scores, such as {decimals[0]}, and not classes. Choose "
            "another field with --label-field, or round the scores. If they are classes, put a letter before each."
        )
    return examples


def _missing_among(classes: set[str]) -> set[str]:
    errors, blanks = (set(filter(pattern.fullmatch, classes)) for pattern in (_SPREADSHEET_ERROR, _NO_NUMBER))
    others = classes - errors - blanks
    return errors | blanks if others and all(map(_NUMBER.fullmatch, others)) else errors


def check_spelling(classes: set[str]) -> None:
    """Refuse two classes that are probably one."""
    seen: dict[str, str] = {}
    for name in sorted(classes):
        other = seen.setdefault({"true": "1", "false": "0"}.get(name, name.casefold()), name)
        if other != name:
            raise InputError(
                f"the labels {other!r} and {name!r} both occur. Spell them alike, or rename one of two classes."
            )


def _class_of(label: Kept) -> str:
    """One name for 1, 1.0 and "1", and one for true and "True": formats differ in how they store them."""
    name = (label.decode() if isinstance(label, bytes) else str(label)).strip()
    if _WHOLE.fullmatch(name):
        return str(int(name.partition(".")[0]))
    return name.lower() if name.lower() in ("true", "false") else name


def _reading(
    options: CompareOptions, field: str | None, keep: str | None = None, document_per: str | None = None
) -> Reading:
    shared = {"format": options.format, "encoding": options.encoding, "on_error": options.on_error}
    return Reading(text_field=field, keep=keep, document_per=document_per, **shared)  # type: ignore[arg-type]


def _records(data: object, reading: Reading, flags: dict[str, str], skips: list[object]) -> Iterator[tuple[str, Kept]]:
    """Each text, with the kept field if there is one. In errors, `flags` replace those of a build."""
    try:
        for each in find_inputs(data, reading, splits="refuse"):
            for chunk in each.chunks(reading, _CHUNK_BYTES):
                found = chunk.documents(reading)
                skips += found.skips
                for number, text in enumerate(found.texts):
                    value = found.kept[number][0] if found.kept else None
                    if reading.keep and (value is None or (isinstance(value, str | bytes) and not value.strip())):
                        bad = BadRecord(
                            "missing field", f"{reading.keep[0]!r} is missing. Fill it in, or check --keep."
                        )
                        skips.append(skip_or_fail(bad, chunk.file, found.lines[number], reading))
                    else:
                        yield text, value
    except InputError as error:
        raise InputError(re.sub("--text-field|--keep", lambda flag: flags.get(flag[0], flag[0]), str(error))) from None
