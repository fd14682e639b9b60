"""Ids that another tool made: taking them from a field or from bytes, and telling when their width is wrong."""

from array import array

import numpy as np

from maskloom.inputs.reading import CONTAINER, BadRecord, KnownIds, Reading, Value

MASKED_OUT = 2**32 - 1
"""Stands for a token that its record's `attention_mask` calls padding."""
MASK_FIELD = "attention_mask"
_ENOUGH_TO_JUDGE = 32


def known_ids(reading: Reading) -> KnownIds:
    if reading.known_ids is None:
        raise BadRecord(CONTAINER, "these are ids, from which no tokenizer can be trained. Give their --tokenizer.")
    return reading.known_ids


def ids_of_field(value: Value, given_mask: Value, reading: Reading) -> bytes:
    """A field's ids as uint32 bytes. Those that the record's mask hides become `MASKED_OUT`."""
    ids = ids_of_bytes(value, reading) if isinstance(value, bytes) else _integers(value)
    if ids is None:
        hint = " For text, use --text-field." if isinstance(value, str) else ""
        problem = "null" if value is None else "not a flat list of whole numbers"
        raise BadRecord("not ids", f"the field {reading.text_field!r} is {problem}.{hint}")
    if len(ids) and not 0 <= ids.min() <= ids.max() < MASKED_OUT:
        raise outside_vocabulary(int(ids.min() if ids.min() < 0 else ids.max()), reading)
    ids = ids.astype("<u4")
    if given_mask is not None:
        mask = np.frombuffer(given_mask, np.uint8) if isinstance(given_mask, bytes) else _integers(given_mask)
        if mask is not None and isinstance(given_mask, bytes) and len(ids) and not len(mask) % len(ids):
            mask = mask.reshape(len(ids), -1).max(axis=1)
        if mask is None or len(mask) != len(ids):
            raise BadRecord("not ids", f"its {MASK_FIELD} does not have a number for each of its {len(ids):,} ids.")
        ids[mask == 0] = MASKED_OUT
    return ids.tobytes()


def _integers(value: Value) -> np.ndarray | None:
    try:
        found = np.asarray(array("q", value) if isinstance(value, list | tuple) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found.ndim == 1 and (found.dtype.kind in "iub" or not len(found)) else None


def ids_of_bytes(data: bytes, reading: Reading) -> np.ndarray:
    """Bare ids of `reading.dtype`. A wrong width would spoil every record, so it is never skipped."""
    if reading.dtype is None:
        raise BadRecord(CONTAINER, f"these bytes don't state their width. Give it, as in --dtype {likely_dtype(data)}.")
    dtype = np.dtype(reading.dtype).newbyteorder("<")
    if len(data) % dtype.itemsize:
        raise BadRecord(CONTAINER, f"these bytes are not a whole number of {dtype} ids. Check --dtype, and the copy.")
    ids, vocab_size = np.frombuffer(data, dtype), known_ids(reading).vocab_size
    likely = likely_dtype(data, vocab_size)
    if np.dtype(likely).itemsize > dtype.itemsize:
        raise BadRecord(CONTAINER, f"read as {dtype}, every second id is about 0. Give --dtype {likely}.")
    sample = ids[:4096]
    if np.dtype(likely).itemsize < dtype.itemsize and 2 * np.count_nonzero(sample >= vocab_size) > len(sample) > 8:
        raise BadRecord(CONTAINER, f"read as {dtype}, most ids are outside the vocabulary. Give --dtype {likely}.")
    return ids


def likely_dtype(data: bytes, vocab_size: int = 1 << 18) -> str:
    """Guess the dtype of bare ids. Wide ids are recognised by their upper halves, which are 0 or close to it."""
    for name, half, most in (("int64", "<u4", 0), ("uint32", "<u2", (vocab_size - 1) >> 16)):
        size = np.dtype(name).itemsize
        lower, upper = np.frombuffer(data, half, min(len(data), 1 << 14) // size * 2).reshape(-1, 2).T
        if np.count_nonzero(lower > most) >= _ENOUGH_TO_JUDGE and upper.max() <= most:
            return name
    return "uint16"


def outside_vocabulary(id: int, reading: Reading) -> BadRecord:
    return BadRecord(
        "id outside the vocabulary",
        f"the id {id:,} is outside the vocabulary of {known_ids(reading).vocab_size:,}. Give the --tokenizer that made "
        "these ids.",
    )
