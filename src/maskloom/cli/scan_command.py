"""`maskloom scan`."""

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Argument, Option

from maskloom.cli.build_commands import _cluster, log_to_terminal, named_paths
from maskloom.cli.declared_options import options_of
from maskloom.declared import show_options
from maskloom.errors import OptionError, check_int
from maskloom.markup import printable
from maskloom.scanning.scan_options import UNNAMED, ScanOptions


def scan(
    corpus: Annotated[str, Argument(metavar="CORPUS", help="A corpus folder, as `maskloom build` makes.")],
    *,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster, on a shared disk.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    **options: Any,
) -> None:
    """Mark near-copies, loops and overlap with test data, as columns. Rerun it to resume."""
    from maskloom.scanning.cleaning import scan_summary
    from maskloom.scanning.scan import scan as scan_corpus

    if not quiet:
        log_to_terminal()
    named = named_paths(options["against"] or [], UNNAMED)
    is_unnamed = list(map(str, named.get(UNNAMED, ()))) == options["against"]
    options["against"] = named[UNNAMED] if named and is_unnamed else named
    with _cluster(scheduler) as executor:
        _print(scan_summary(scan_corpus(corpus, executor=executor, progress=not quiet, **options)))


show_options(scan, options_of(ScanOptions))


def show_cluster(data: object, document: int, count: int, as_json: bool) -> None:
    from maskloom.corpus import Corpus
    from maskloom.scanning.cleaning import cluster_lines

    if as_json or not isinstance(data, Corpus) or data.digest != data.stored.digest:
        raise OptionError("--cluster prints documents of one whole corpus as text. Give only its folder, and --count.")
    _print(cluster_lines(data, check_int("--cluster", document, 0, len(data) - 1), count))


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line, keep_lines=True))
