"""Reads any supported input as documents, each a text or an array of ids."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import chain, islice
from typing import Any

import numpy as np

from maskloom import formats
from maskloom.building.input_plan import take
from maskloom.corpus import Corpus
from maskloom.corpus.stored import is_corpus
from maskloom.errors import InputError, OptionError, check_choice, log, warn
from maskloom.inputs.find_inputs import find_inputs
from maskloom.inputs.one_input import Input
from maskloom.inputs.reading import Reading
from maskloom.storage.walking import expand_home
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

CHUNK_BYTES = 1 << 20

Document = str | np.ndarray


def opened(data: Any, tokenizer: Any) -> tuple[Any, Tokenizer]:
    """`data`, with a corpus folder opened, and the tokenizer that goes with it."""
    folder = expand_home(os.fspath(data)) if isinstance(data, str | os.PathLike) else ""
    if os.path.isdir(folder) and is_corpus(folder):
        data = formats.open(data)
    if tokenizer is None:
        if not isinstance(data, Corpus):
            raise OptionError("this data needs a tokenizer. Give the model's: a hub name, a folder or a live object.")
        return data, data.tokenizer
    tokenizer = Tokenizer(tokenizer)
    if isinstance(data, Corpus) and not same_vocabulary(data.tokenizer, tokenizer, may_add=True):
        raise OptionError(
            f"this corpus was built with another vocabulary than that of {tokenizer.name!r}. "
            "Give the text itself, or build the corpus with the model's tokenizer."
        )
    return data, tokenizer


def reading_of(options: dict[str, Any]) -> Reading:
    for name in options:
        check_choice("option", name, (field.name for field in fields(Reading)))
    return Reading(**options)


def documents(data: Any, tokenizer: Tokenizer, reading: Reading) -> Iterator[Document]:
    """Of any input but a Corpus: lazily, in order. Ids come without padding or special tokens around them."""
    for each in find_inputs(data, reading, splits="refuse"):
        if each.left_out:
            some = ", ".join(f"{name} ({reason})" for name, reason in each.left_out[:10])
            log.info("files left out: %s, starting with %s", f"{len(each.left_out):,}", some)
        if each.records is not None:
            rest = iter(each.records)
            first = list(islice(rest, 1))
            records = chain(first, rest)
            if first and _holds_ids(first[0], reading.text_field):
                yield from (_ids(record, number, tokenizer) for number, record in enumerate(records, 1))
                continue
            each = Input(None, records=records)
        for chunk in each.chunks(reading, CHUNK_BYTES):
            found = chunk.documents(reading)
            for doubt in chunk.doubts:
                warn(doubt)
            if found.skips:
                skip = found.skips[0]
                warn(
                    f"{skip.file or 'the input'}: left out {len(found.skips):,} bad records, "
                    f"the first at {skip.line}: {skip.message}"
                )
            yield from found.texts


def _holds_ids(record: Any, text_field: str) -> bool:
    if isinstance(record, Mapping):
        return "input_ids" in record and text_field.partition(".")[0] not in record
    return isinstance(record, list | tuple) or hasattr(record, "shape")


def _ids(record: Any, number: int, tokenizer: Tokenizer) -> np.ndarray:
    given, mask = (record.get("input_ids"), record.get("attention_mask")) if hasattr(record, "get") else (record, None)
    try:
        ids = _array(given)
        whole = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size)
        ids = ids if mask is None else ids[_array(mask) != 0]
    except (ValueError, IndexError):
        whole = False
    if not whole:
        raise InputError(f"record {number}: this is not one list of token ids. Give only texts, or only such lists.")
    if ids.size and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise InputError(
            f"record {number}: its ids run from {ids.min()} to {ids.max()}, and those of {tokenizer.name!r} from 0 to "
            f"{tokenizer.vocab_size - 1}. Give the tokenizer that made them."
        )
    ids = ids.astype(np.int64)
    prefix, suffix = tokenizer.template.prefix, tokenizer.template.suffix
    if suffix and tuple(ids[-len(suffix) :]) == suffix:
        ids = ids[: -len(suffix)]
    return ids[len(prefix) :] if tuple(ids[: len(prefix)]) == prefix else ids


def _array(values: Any) -> np.ndarray:
    # Tensors of every framework and device have `tolist`.
    return np.asarray(values.tolist() if hasattr(values, "tolist") else values)


def encode(batch: Sequence[Document], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each document's ids. `batch` is all texts or all ids."""
    texts = [document for document in batch if isinstance(document, str)]
    if not texts:
        return [np.asarray(document) for document in batch]
    encoded = tokenizer.encode_documents(texts, "none")
    return np.split(encoded.tokens, encoded.sentences[encoded.documents[1:-1]])


def in_batches(items: Iterable[Document]) -> Iterator[list[Document]]:
    """Group documents into lists of about `CHUNK_BYTES`, to be tokenized together."""
    rest = iter(items)
    while True:
        batch = take(rest, CHUNK_BYTES, lambda item: len(item) + 1)
        if not batch:
            return
        yield batch
