"""The work that any process can do: a batch of text in, a piece of the corpus on disk out.

A piece is named by its input and appears whole or not at all, so a task may run twice, late, or beside its twin.
"""

import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.corpus.building.account import EMPTY, Account
from maskloom.corpus.building.folder import writing
from maskloom.corpus.building.plan import Batch, Group
from maskloom.corpus.manifest import checksum
from maskloom.corpus.parts import Part, hash_documents, make_origins, token_dtype
from maskloom.errors import DataError
from maskloom.files import atomic_path
from maskloom.text.documents import parse
from maskloom.text.faults import Skip
from maskloom.text.reading import Reading
from maskloom.tokenizer import Tokenizer

_loaded = threading.local()


class Piece(msgspec.Struct):
    arrays: list[memoryview]
    labels: list[bytes]
    account: Account
    skips: list[Skip]


@dataclass(frozen=True)
class Workshop:
    """The folder of one build's pieces, and how they are made."""

    folder: Path
    reading: Reading
    split: str
    description: dict[str, Any]
    """Of the tokenizer."""

    def tokenize_group(self, group: Group) -> None:
        names = []
        for batch in group.batches():
            names.append(batch.name)
            self.tokenize(batch)
        self.list_pieces(group, names)

    def tokenize(self, batch: Batch) -> None:
        if not self.has(batch.name):
            data = msgspec.msgpack.encode(self._piece(batch))
            self._write(f"{batch.name}.piece", checksum(data).encode(), data)

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.piece").exists()

    def list_pieces(self, group: Group, names: list[str]) -> None:
        """Lets a rerun know that a group is done without reading it."""
        self._write(f"{group.stamp}.list", msgspec.json.encode(names))

    def finished_pieces(self, group: Group) -> list[str] | None:
        try:
            names = msgspec.json.decode((self.folder / f"{group.stamp}.list").read_bytes(), type=list[str])
        except (OSError, msgspec.DecodeError):
            return None
        return names if all(map(self.has, names)) else None

    def read(self, name: str) -> tuple[Part, Piece]:
        path = self.folder / f"{name}.piece"
        data = memoryview(path.read_bytes())
        if not _is_whole(data):
            for other in list(self.folder.glob("*.piece")):
                if not _is_whole(memoryview(other.read_bytes())):
                    other.unlink()
            raise DataError(f"{path}: was damaged, perhaps by a power cut. Rerun the build to make it again.")
        piece = msgspec.msgpack.decode(data[32:], type=Piece)
        dtypes = token_dtype(self.description["vocab_size"]), "<i8", "<i8", "<u8", "<i8"
        tokens, sentences, documents, hashes, origins = map(np.frombuffer, piece.arrays, dtypes)
        return Part(tokens, sentences, documents, hashes, origins.reshape(-1, 4), piece.labels), piece

    def _piece(self, batch: Batch) -> Piece:
        tokenizer = self._tokenizer()
        parsed = [parse(block, self.reading) for block in batch.blocks]
        texts = [text for found in parsed for text in found.texts]
        tokens, sentences, documents = tokenizer.encode_documents(texts, self.split)
        origins, labels = make_origins(
            [(block.file, len(found.texts)) for block, found in zip(batch.blocks, parsed, strict=True)],
            [line for found in parsed for line in found.lines],
            [identity for found in parsed for identity in found.ids] if self.reading.id_field else [],
        )
        kept = np.diff(documents) > 0
        documents, origins = documents[np.append(True, kept)], origins[kept]
        skips = [skip for found in parsed for skip in found.skips]
        account = Account(
            read=len(texts) + len(skips),
            kept=len(origins),
            skipped={**Counter(skip.reason for skip in skips), EMPTY: len(texts) - len(origins)},
            tokens=len(tokens),
            unknown_tokens=0 if tokenizer.unk_id is None else int(np.count_nonzero(tokens == tokenizer.unk_id)),
            long_titles=sum(found.long_titles for found in parsed),
            files=dict(Counter(note for block in batch.blocks for note in block.notes)),
        )
        arrays = tokens, sentences, documents, hash_documents(tokens, sentences[documents]), origins.ravel()
        return Piece([array.view(np.uint8).data for array in arrays], labels, account, skips)

    def _tokenizer(self) -> Tokenizer:
        tokenizer: Tokenizer | None = getattr(_loaded, "tokenizer", None)
        if tokenizer is None or tokenizer.digest != self.description["digest"]:
            if not (self.folder / "tokenizer.json").exists():
                raise DataError(f"{self.folder}: a worker can't see this folder. All must share the file system.")
            tokenizer = Tokenizer.restore(self.folder / "tokenizer.json", self.description)
            _ = tokenizer.json  # the file goes with this build, and the worker may serve another
            lend_tokenizer(tokenizer)
        return tokenizer

    def _write(self, name: str, *contents: bytes) -> None:
        with writing(self.folder), atomic_path(self.folder / name) as temporary, open(temporary, "wb") as file:
            file.writelines(contents)


def _is_whole(piece: memoryview) -> bool:
    return piece[:32] == checksum(piece[32:]).encode()


def lend_tokenizer(tokenizer: Tokenizer | None) -> None:
    """Spares this thread the loading of a tokenizer that it already has."""
    _loaded.tokenizer = tokenizer
