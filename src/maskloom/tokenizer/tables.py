"""The per-id tables that masking needs, kept on disk because a large vocabulary takes a second to go through."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from maskloom.files import atomic_path, cache_folder
from maskloom.tokenizer import vocabulary, words

_WORTH_KEEPING = 10_000


def token_tables(
    digest: str, vocab_size: int, special_ids: frozenset[int], read: Callable[[], vocabulary.Vocabulary]
) -> tuple[np.ndarray, np.ndarray]:
    """The flags and the replacement ids."""
    path = _path(digest, special_ids) if vocab_size >= _WORTH_KEEPING else None
    data = _load(path) if path else b""
    if len(data) != 2 * vocab_size:
        data = words.token_flags(read(), special_ids).tobytes() + words.replaceable(read(), special_ids).tobytes()
        if path:
            with suppress(OSError), atomic_path(path) as temporary:
                temporary.write_bytes(zlib.compress(data, 1))
    flags, replaceable = np.frombuffer(data, np.uint8).reshape(2, -1)
    return flags.copy(), np.flatnonzero(replaceable).astype(np.int32)


def _path(digest: str, special_ids: frozenset[int]) -> Path | None:
    with suppress(OSError):
        if folder := cache_folder("tokens"):
            rules = b"".join(Path(module.__file__ or "").read_bytes() for module in (vocabulary, words))
            return folder / f"{digest}-{zlib.crc32(rules + repr(sorted(special_ids)).encode()):08x}"
    return None


def _load(path: Path) -> bytes:
    """zlib's checksum tells a damaged file."""
    with suppress(OSError, zlib.error):
        return zlib.decompress(path.read_bytes())
    return b""
