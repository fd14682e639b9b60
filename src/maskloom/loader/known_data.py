"""Data that a shared recipe names by its digest. Where it lies is kept in this machine's cache, not in the recipe."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from maskloom import formats
from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError
from maskloom.formats.finding import kind_of_tokens
from maskloom.formats.records import Records
from maskloom.storage import cache
from maskloom.storage.files import checksum
from maskloom.tokenizer import Tokenizer

_PLACES = "places"


def digest_of(data: Corpus | Records) -> str:
    """Of all that is stored, whichever view of it this is."""
    return data.stored.digest if isinstance(data, Corpus) else data.digest


def remember(data: Corpus | Records) -> None:
    paths = getattr(data, "paths", [None])
    if isinstance(data, Corpus):  # several that were opened as one have no location
        paths = [data.location] if data.location else {each.name.rsplit("/shards/", 1)[0]: 0 for each in data.shards}
    if all(paths):
        places = [path if "://" in path else os.path.abspath(path) for path in map(str, paths)]
        cache.store(_PLACES, digest_of(data), msgspec.json.encode(places))


def open_known(digest: str, build: Mapping[str, Any] | None = None, **arguments: Any) -> Corpus | Records:
    """The data with this digest, at `path` if that is given. Text is built again with the options in `build`."""
    way_on = "Give the data that the run was trained on as an argument."
    known = msgspec.json.decode(cache.load(_PLACES, digest) or b"[]")
    path = arguments.pop("path", None) or [place for place in known if "://" in place or os.path.exists(place)]
    if not path:
        raise OptionError(f"this machine does not know where the recipe's data is (its digest is {digest}). {way_on}")
    data = open_or_build(path, build, **arguments)
    if digest_of(data) != digest:
        raise OptionError(f"{path}: is not the recipe's data, whose digest is {digest}. {way_on}")
    return data


def open_or_build(path: Any, build: Mapping[str, Any] | None, **arguments: Any) -> Corpus | Records:
    if build is None and kind_of_tokens(path) is None and isinstance(path, str | os.PathLike) and os.path.exists(path):
        raise OptionError(
            f"{path}: is not the recipe's data, which is tokenized. Give that. To train on other text, replace the "
            "recipe's `data`, and delete its `as_trained`."
        )
    if build is None or is_tokenized(path, build):
        return formats.open(path, **arguments)
    corpus = built_in_cache(path, Tokenizer(arguments.get("tokenizer")), build, progress=True)
    if corpus is None:
        raise OptionError(
            "this text can't be built into the cache. Give files, and a MASKLOOM_CACHE that can be written."
        )
    return corpus


def is_tokenized(data: Any, build: Mapping[str, Any]) -> bool:
    """Whether `data` names a corpus or records, and not something for a build with these options."""
    return "dtype" not in build and build.get("format") != "ids" and kind_of_tokens(data) is not None


def built_in_cache(text: Any, tokenizer: Tokenizer, options: Mapping[str, Any], progress: bool) -> Corpus | None:
    """The text as a corpus in the cache. None if it could not be built again once the cache is lost."""
    from maskloom.building.build import build
    from maskloom.building.builder import OtherCorpusError

    corpora, name = cache.cache_folder("corpora"), _name_of(text)
    if corpora is None or name is None:
        return None
    settings = sorted((option, value) for option, value in options.items() if option != "workers")
    key = cache.entry_name((name, tokenizer.digest, settings))
    # If the files have changed, their earlier corpus is left alone: another run may be training on it.
    version = 0
    while True:
        with suppress(OtherCorpusError):
            return build(text, corpora / f"{key}-{version}", tokenizer=tokenizer, progress=progress, **options)
        version += 1


def _name_of(text: Any) -> object:
    """What tells this input from others. None if it can be read only once."""
    from maskloom.inputs.find_inputs import sources_of

    if not isinstance(text, str | os.PathLike | list | tuple):
        return None
    sources = sources_of(text)
    if not isinstance(sources, list):
        return checksum("".join(checksum(ascii(record).encode()) for record in sources.records or ()).encode())
    names = [os.fspath(path) if isinstance(path, os.PathLike) else str(path) for path in sources]
    if any(name == "-" or Path(name).is_fifo() or Path(name).is_char_device() for name in names):
        return None
    return [name if "://" in name else os.path.abspath(name) for name in names]
