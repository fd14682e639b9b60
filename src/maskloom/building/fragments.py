"""The work that any process can do: a batch of text in, a fragment of the corpus on disk out.

A fragment is named by its input and appears whole or not at all, so a task may be done twice, late, or beside its twin.
"""

import os
import struct
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import msgspec
import numpy as np

from maskloom.building.account import EMPTY, BuildAccount, by_reason
from maskloom.building.corpus_folder import writing
from maskloom.building.end_markers import count_end_markers, ending_at_markers
from maskloom.building.input_plan import InputGroup, TextBatch
from maskloom.building.kept_fields import FirstSeen, kind_of_value
from maskloom.building.shard_writer import DocumentArrays, make_origins
from maskloom.building.tokenizer_fit import Fit, fit_of
from maskloom.building.unframing import known_ids_of, unframed
from maskloom.corpus.shard import hash_documents, token_dtype
from maskloom.corpus.stored_shard import FILE, LINE
from maskloom.errors import DataError, OptionError, log
from maskloom.inputs.documents import Documents
from maskloom.inputs.reading import Reading, Skip, place
from maskloom.storage.files import atomic_path, checksum
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.engines.engine import Encoded, offsets_of
from maskloom.tokenizer.identity import Description

_loaded = threading.local()


class Summary(msgspec.Struct):
    """The start of a fragment's file. For most fragments, the build's main process reads only this."""

    account: BuildAccount
    skips: list[Skip]
    first_seen: list[FirstSeen]
    body_checksum: str = ""
    fit: Fit = msgspec.field(default_factory=Fit)


class Fragment(msgspec.Struct):
    arrays: list[memoryview]
    labels: list[bytes]
    kept: list[list[Any]] = []
    """Each document's kept fields."""
    word_bits: bytes = b""


_HEAD = struct.Struct("<32sQ")
"""The summary's checksum and size."""
_SUMMARIES = msgspec.msgpack.Decoder(Summary)


@dataclass(frozen=True)
class BuildFolder:
    """The folder of one build's fragments, and how they are made."""

    folder: Path
    reading: Reading
    split: str
    description: Description
    """The tokenizer's `describe()`."""
    special_tokens: str = "text"
    words: str | None = None

    def tokenize_group(self, group: InputGroup) -> None:
        names = []
        for batch in group.batches():
            names.append(batch.name)
            self.tokenize(batch)
        self.list_fragments(group, names)

    def tokenize(self, batch: TextBatch) -> None:
        if not self.has(batch.name):
            summary, fragment = self._fragment(batch)
            body = msgspec.msgpack.encode(fragment)
            summary.body_checksum = checksum(body)
            start = msgspec.msgpack.encode(summary)
            self._write(f"{batch.name}.fragment", _HEAD.pack(checksum(start).encode(), len(start)), start, body)

    def fit(self, batch: TextBatch) -> Fit:
        return self._fragment(batch)[0].fit

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def discard(self, names: list[str]) -> None:
        for name in names:
            Path(self._path(name)).unlink(missing_ok=True)

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}.fragment"

    def list_fragments(self, group: InputGroup, names: list[str]) -> None:
        """Lets a rerun know that a group is done without reading it."""
        self._write(f"{group.stamp}.list", msgspec.json.encode(names))

    def finished_fragments(self, group: InputGroup) -> list[str] | None:
        try:
            names = msgspec.json.decode((self.folder / f"{group.stamp}.list").read_bytes(), type=list[str])
        except (OSError, msgspec.DecodeError):
            return None
        return names if all(map(self.has, names)) else None

    def summary(self, name: str) -> Summary:
        with open(self._path(name), "rb") as file:
            return _summary_in(file) or self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        for other in list(self.folder.glob("*.fragment")):
            with suppress(FileNotFoundError):  # another worker has found damage too
                if _body_of(other) is None:
                    other.unlink()
        raise DataError(f"{self._path(name)}: was damaged, perhaps by a power cut. Rerun the build to make it again.")

    def read(self, name: str) -> DocumentArrays:
        body = _body_of(self._path(name)) if self.has(name) else None
        fragment = msgspec.msgpack.decode(body or self._refuse(name), type=Fragment)
        dtypes = token_dtype(self.description["vocab_size"]), "<i8", "<i8", "<u8", "<i8"
        tokens, sentences, documents, hashes, origins = map(np.frombuffer, fragment.arrays, dtypes)
        kept = np.array(fragment.kept, object).reshape(-1, len(self.reading.keep)) if self.reading.keep else None
        starts = np.unpackbits(np.frombuffer(fragment.word_bits, np.uint8), count=len(tokens)) if self.words else None
        origins = origins.reshape(-1, 4)
        return DocumentArrays(tokens, sentences, documents, hashes, origins, fragment.labels, kept, starts)

    def _fragment(self, batch: TextBatch) -> tuple[Summary, Fragment]:
        tokenizer = self._tokenizer()
        parsed = [chunk.documents(self.reading) for chunk in batch.chunks]
        texts = [text for found in parsed for text in found.texts]
        if self.special_tokens == "keep":
            texts = ending_at_markers(texts, tokenizer)
        (tokens, sentences, documents), records, taken_off = self._encode(parsed, texts, tokenizer)
        ids = [identity for found in parsed for identity in found.ids]
        origins, labels = make_origins(
            [(chunk.file, len(found.lines)) for chunk, found in zip(batch.chunks, parsed, strict=True)],
            [line for found in parsed for line in found.lines],
            ids if self.reading.id_field or any(ids) else [],
        )
        kept = np.diff(documents) > 0
        documents, origins, records = documents[np.append(True, kept)], origins[records[kept]], records[kept]
        skips = [skip for found in parsed for skip in found.skips]
        spelled = tokenizer.count_spelled_specials(texts if self.special_tokens == "text" else ())
        account = BuildAccount(
            read=len(kept) + len(skips),
            kept=len(origins),
            skipped={**Counter(skip.reason for skip in skips), EMPTY: len(kept) - len(origins)},
            tokens=len(tokens),
            unknown_tokens=tokenizer.count_unknown(tokens),
            long_titles=sum(found.long_titles for found in parsed),
            files=dict(Counter(note for chunk in batch.chunks for note in chunk.notes)),
            doubts=[doubt for chunk in batch.chunks for doubt in chunk.doubts],
            spelled_specials=dict(spelled),
            end_markers=dict(count_end_markers(texts, tokenizer, spelled, self.special_tokens == "keep")),
            taken_off=taken_off,
            left_out=by_reason(file for chunk in batch.chunks for file in chunk.left_out),
        )
        arrays = tokens, sentences, documents, hash_documents(tokens, sentences[documents]), origins.ravel()
        values = [values for found in parsed for values in found.kept]
        values = [values[record] for record in records.tolist()] if values else []
        first_seen: list[FirstSeen] = [{} for _ in self.reading.keep]
        for seen, column in zip(first_seen, zip(*values, strict=True), strict=False):
            for document, kind in enumerate(map(kind_of_value, column)):
                if kind and kind not in seen:
                    file, line = origins[document, [FILE, LINE]].tolist()
                    seen[kind] = place(batch.chunks[file].file if file >= 0 else None, line)
        fragment = Fragment([array.view(np.uint8).data for array in arrays], labels, values)
        if self.words:
            starts = tokenizer.word_starts(texts, self.words, special_tokens=self.special_tokens)
            assert len(starts) == len(tokens), "every engine gives the reference's ids"
            fragment.word_bits = np.packbits(starts).tobytes()
        fit = fit_of(batch, parsed, tokens, tokenizer, self.special_tokens)
        return Summary(account, skips, first_seen, fit=fit), fragment

    def _encode(
        self, parsed: list[Documents], texts: list[str], tokenizer: Tokenizer
    ) -> tuple[Encoded, np.ndarray, dict[str, int]]:
        """The documents, the record that each is from, and what was taken off ready ids."""
        encode = partial(tokenizer.encode_documents, split=self.split, special_tokens=self.special_tokens)
        if all(found.tokens is None for found in parsed):
            self._say_once_if_slow(tokenizer)
            return encode(texts), np.arange(len(texts)), {}
        if self.words or self.reading.skip_title:
            raise OptionError("--words and --skip-title need text, and these inputs hold ids. Leave them out.")
        parts, records, taken_off, first = [], [], Counter[str](), 0
        for found in parsed:
            if found.tokens is None or found.ends is None:
                parts.append(encode(found.texts))
                records.append(first + np.arange(len(found.texts)))
            else:
                own = unframed(found.tokens, found.ends, known_ids_of(tokenizer), self.special_tokens == "text")
                parts.append(Encoded(own.tokens, offsets_of(own.lengths[own.lengths > 0]), offsets_of(own.lengths > 0)))
                records.append(first + own.records)
                taken_off.update(own.taken_off)
            first += len(found.lines)
        tokens = np.concatenate(
            [part.tokens for part in parts], dtype=token_dtype(tokenizer.vocab_size), casting="unsafe"
        )
        sentences, documents = (offsets_of(np.concatenate([np.diff(part[at]) for part in parts])) for at in (1, 2))
        return Encoded(tokens, sentences, documents), np.concatenate(records), dict(taken_off)

    def _say_once_if_slow(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.has_fast_engine(special_tokens=self.special_tokens):
            with suppress(OSError):
                (self.folder / "slow").touch(exist_ok=False)  # one worker of all gets past this
                log.warning(
                    "no fast engine is exact for this tokenizer, so the `tokenizers` library does the work, at about "
                    "1 MB a second on each worker."
                )

    def _tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer | None = getattr(_loaded, "tokenizer", None)
        if tokenizer is None or tokenizer.digest != self.description["digest"]:
            if not (self.folder / "tokenizer.json").exists():
                raise DataError(f"{self.folder}: a worker can't see this folder. All must share the file system.")
            tokenizer = Tokenizer.restore(self.folder / "tokenizer.json", self.description)
            _ = tokenizer.json  # read it now: this build will remove the file, and the worker may outlive it
            lend_tokenizer(tokenizer)
        return tokenizer

    def _write(self, name: str, *contents: bytes) -> None:
        with writing(self.folder), atomic_path(self.folder / name) as temporary, open(temporary, "wb") as file:
            file.writelines(contents)


def _summary_in(file: IO[bytes]) -> Summary | None:
    """None if it is damaged."""
    stored, size = _HEAD.unpack(file.read(_HEAD.size).ljust(_HEAD.size))
    start = file.read(min(size, os.fstat(file.fileno()).st_size))
    return _SUMMARIES.decode(start) if checksum(start).encode() == stored else None


def _body_of(path: str | Path) -> bytes | None:
    """None if any of the file is damaged."""
    with open(path, "rb") as file:
        summary, body = _summary_in(file), file.read()
    return body if summary and checksum(body) == summary.body_checksum else None


def lend_tokenizer(tokenizer: Tokenizer | None) -> None:
    """Give this thread a tokenizer that is already loaded, so that its tasks don't load it again."""
    _loaded.tokenizer = tokenizer
