"""`maskloom build` and `maskloom merge`."""

import atexit
import gc
import logging
import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maskloom.building.settings import BuildSettings
from maskloom.cli.declared_options import options_of
from maskloom.declared import show_options
from maskloom.errors import Error, OptionError, import_extra
from maskloom.markup import printable
from maskloom.storage.remote.urls import public_name

if TYPE_CHECKING:
    from maskloom.corpus import Corpus


Output = Annotated[str, Option("--output", "-o", metavar="DIR", help="The corpus folder. A build also takes a URL.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the corpus in DIR, once the new one is whole.")]


def build(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs, URLs, or - for a pipe.")],
    output: Output,
    *,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster, on a shared disk.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    **options: Any,
) -> None:
    """Tokenize text into a corpus. Rerun it to resume."""
    if "numpy" not in sys.modules:  # so this process is the command's own
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a build has no use for them, and they spin as they start
        gc.set_threshold(100_000)  # importing makes many objects, and no garbage
        atexit.register(gc.freeze)  # or exiting would walk them all
    from maskloom.building.build import build as build_corpus

    if not quiet:
        log_to_terminal()
    part, paths = options.pop("part"), [TypedPath(name) for name in inputs]
    with _cluster(scheduler) as executor:
        corpus = build_corpus(paths, output, executor=executor, part=_part(part), progress=not quiet, **options)
    if corpus is None:
        print(f"part {part} is done; the corpus appears when all parts are")
    else:
        _report(corpus, output)


show_options(build, options_of(BuildSettings))


def merge(
    corpora: Annotated[list[str], Argument(metavar="CORPUS...", help="Corpus folders that share a tokenizer.")],
    output: Output,
    overwrite: Overwrite = False,
) -> None:
    """Join corpora into one, without tokenizing again."""
    from maskloom.building.merge import merge as merge_corpora

    log_to_terminal()
    _report(merge_corpora(corpora, output, overwrite=overwrite), output)


class TypedPath:
    """A path as it was typed. A string could be taken for a text, and `Path` would spoil a URL."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__


def named_paths(words: list[str], default: str | None) -> dict[str, list[TypedPath]]:
    """From words that are NAME=PATH, or a path alone. Without a `default`, that is its own name."""
    named: dict[str, list[TypedPath]] = {}
    for word in words:
        has_name = re.match(r"[\w .+-]+=", word) and not os.path.exists(word)
        name, _, path = word.partition("=") if has_name else (default or word, "", word)
        named.setdefault(name, []).append(TypedPath(os.path.expanduser(path)))
    return named


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


def log_to_terminal() -> None:
    log = logging.getLogger("maskloom")
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)


def _part(part: str | None) -> tuple[int, int] | None:
    if part is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", part)):
        raise OptionError(f"--part {part!r} must be this part's number, from 0, and how many there are: 3/16.")
    return int(found[1]), int(found[2])


def _cluster(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    distributed = import_extra("distributed", "dask")
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"{address}: no Dask scheduler answers ({error}). Give the address that it printed.") from error


def _report(corpus: "Corpus", output: str) -> None:
    from maskloom.building.account import counted, total_account

    counts = ", ".join(counted(count, name[:-1]) for name, count in corpus.manifest["counts"].items())
    account = total_account(corpus.manifest).lines() if corpus.manifest["builds"] else []
    for line in [*account, f"{public_name(output)}: {counts}, in {counted(len(corpus.shards), 'shard')}"]:
        print(printable(line))
