"""Counts that take a pass over a corpus's offsets. They are kept in the cache, and may be saved beside the corpus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.errors import DataError, InputError, OptionError, log
from maskloom.storage import cache
from maskloom.storage.files import write_file
from maskloom.storage.remote.remote_folder import RemoteFolder

COUNTS = "counts"

_saved: ContextVar[set[str] | None] = ContextVar("saved", default=None)
_told: set[str | None] = set()


@contextmanager
def saving_counts() -> Iterator[set[str]]:
    """Loaders made in this context save their counts beside the corpus. Yields the set of files written."""
    names: set[str] = set()
    token = _saved.set(names)
    try:
        yield names
    finally:
        _saved.reset(token)


def keeps_all_counts(corpus: Corpus) -> bool:
    """Whether even a small view's counts are worth keeping: they are to be saved, or its offsets must be downloaded."""
    return _saved.get() is not None or corpus.stored.is_remote


def counted_once(corpus: Corpus, key: object, count: Callable[[], bytes]) -> bytes:
    """Counts from the cache, else from beside the corpus, else from `count()`. `key` is all that they depend on."""
    name = Path(COUNTS, cache.entry_name(key))

    def saved_or_new() -> bytes:
        content = cache.unsealed(name, _read(corpus, name))
        if content is not None:
            return content
        if corpus.stored.is_remote and _saved.get() is None and corpus.url not in _told:
            _told.add(corpus.url)
            log.warning(
                "%s has no saved counts for this recipe, so its offsets are fetched and counted. `maskloom plan "
                "--save-counts` spares other machines that.",
                corpus.url or "this data",
            )
        return count()

    content = cache.cached("rows", key, saved_or_new)
    saved, place = _saved.get(), f"{corpus.location}/{name}"
    if saved is not None and place not in saved:
        _write(corpus, name, content + cache.seal(name, content))
        saved.add(place)
    return content


def _read(corpus: Corpus, name: Path) -> bytes:
    with suppress(OSError, InputError):  # a bucket that can't be listed refuses what it lacks
        if corpus.manifest:
            return (corpus.path / name).read_bytes() if corpus.path else _folder(corpus).download(name.as_posix())
    return b""


def _write(corpus: Corpus, name: Path, data: bytes) -> None:
    if not corpus.manifest:
        raise OptionError(
            f"counts are saved in a corpus's folder, and {corpus!r} is not one folder. Merge it into one."
        )
    if corpus.path is None:
        _folder(corpus).check_writable()
        with TemporaryDirectory() as scratch:
            Path(scratch, name.name).write_bytes(data)
            _folder(corpus).upload(name.as_posix(), Path(scratch, name.name))
        return
    try:
        (corpus.path / COUNTS).mkdir(exist_ok=True)
        write_file(corpus.path / name, data)
    except OSError as error:
        raise DataError(f"{corpus.path / name}: can't be written ({error.strerror}). Check its permissions.") from error


def _folder(corpus: Corpus) -> RemoteFolder:
    assert isinstance(corpus.shards[0], RemoteShard)
    return corpus.shards[0].folder
