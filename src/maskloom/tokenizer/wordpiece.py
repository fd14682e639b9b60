"""BERT's WordPiece by tokie, kept to where it is exact."""

import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.text.sentences_bytes import SEPARATOR, JoinedTexts
from maskloom.tokenizer.characters import CharacterGuard, is_settled
from maskloom.tokenizer.encoded import offsets_of
from maskloom.tokenizer.reference import Reference
from maskloom.tokenizer.vocabulary import steps
from maskloom.tokenizer.word_cache import gather

_DIVIDER = "^"
"""Rare punctuation. Put between words, it lets one string hold many, and shows where the ids of each end."""

_CALL_BYTES = 8000
"""A call gets at most twice this, and normalizing can triple it. From 64 KiB on, tokie's ids depend on the cores."""


class Tokie:
    def __init__(self, library: Any, divider_id: int, reference: Reference) -> None:
        self._library = library
        self._divider_id = divider_id
        self._reference = reference
        self._guard = CharacterGuard(is_settled)

    def encode_words(self, texts: JoinedTexts, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of ascending ranges of `texts.data`, and how many each has."""
        # In text that is all ASCII, tokie fails to remove DEL.
        awkward = np.flatnonzero((texts.array == ord(_DIVIDER)) | (texts.array == 0x7F))
        places = np.sort(np.append(self._guard.unsafe_places(texts), awkward))
        unsafe = (np.searchsorted(places, begins) < np.searchsorted(places, ends)) | (ends - begins > _CALL_BYTES)
        letters, offsets = gather(texts.array, begins, np.where(unsafe, 0, ends - begins) + 1)
        letters[offsets[1:] - 1] = ord(_DIVIDER)
        data = letters.tobytes().replace(SEPARATOR, b" ")

        calls = [*offsets[np.searchsorted(offsets, range(0, len(data), _CALL_BYTES))].tolist(), len(data)]
        # One text a call: given more, it starts a thread for each core.
        encode = self._library.encode_batch_flat
        ids = np.concatenate([encode([data[begin:end].decode()], False)[0] for begin, end in pairwise(calls)])
        divides = ids == self._divider_id
        ids, counts = ids[~divides], np.diff(np.flatnonzero(divides), prepend=-1) - 1

        if unsafe.any():
            more_ids, more_counts = self._reference.encode_words(texts, begins[unsafe], ends[unsafe])
            ids = np.insert(ids, np.repeat(offsets_of(counts)[:-1][unsafe], more_counts), more_ids)
            counts[unsafe] = more_counts
        return ids, counts


def load_tokie(definition: dict[str, Any], reference: Reference) -> Tokie | None:
    """tokie, if it is installed and these are settings for which it is known to be exact."""
    model, normalizer = definition["model"], steps(definition["normalizer"])[0]
    specials = [token["content"] for token in definition["added_tokens"]]
    if not (
        model["type"] == "WordPiece"
        and (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) == ("##", 100)
        and model["unk_token"] in model["vocab"]
        and sorted(model["vocab"].values()) == list(range(len(model["vocab"])))
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and normalizer["strip_accents"] in (None, normalizer["lowercase"])
        # With punctuation in it, a special token is no word that tokie could find in the vocabulary.
        and all(len(special) > 1 and special[0] in "[<" for special in specials)
    ):
        return None
    vocab = {_DIVIDER: len(model["vocab"])} | model["vocab"]
    plain = {"added_tokens": [], "post_processor": None, "normalizer": normalizer, "model": model | {"vocab": vocab}}
    try:
        import tokie

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_bytes(msgspec.json.encode(definition | plain))
            return Tokie(tokie.Tokenizer.from_json(str(path)), vocab[_DIVIDER], reference)
    except Exception:
        return None
