"""`maskloom build` and `maskloom merge`."""

import logging
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maskloom.errors import Error, OptionError, import_extra
from maskloom.inputs.reading import FORMATS, MAX_DOCUMENT_BYTES, MAX_JSON_DEPTH, MAX_LINE_BYTES
from maskloom.markup import printable
from maskloom.storage.remote.urls import public_name

if TYPE_CHECKING:
    from maskloom.corpus import Corpus


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


Output = Annotated[str, Option("--output", "-o", metavar="DIR", help="The corpus folder. A build also takes a URL.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the corpus in DIR, once the new one is whole.")]


def build(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs, URLs, or - for a pipe.")],
    output: Output,
    tokenizer: Annotated[
        str | None, _option("NAME_OR_PATH", "A hub name, folder, tokenizer.json, vocab.txt or vocab.json.")
    ] = None,
    text_field: Annotated[
        str | None,
        _option("FIELD", "The field with a record's text, as in meta.body, or a column's number.  [default: text]"),
    ] = None,
    tokens_field: Annotated[
        str | None, _option("FIELD", "The field that holds a record's ids, if it is tokenized.")
    ] = None,
    dtype: Annotated[str | None, _option("NAME", "The type of ids in a file with no header, such as uint16.")] = None,
    id_field: Annotated[str | None, _option("FIELD", "Keep this field as each document's id.")] = None,
    keep: Annotated[
        list[str] | None, _option("FIELD", "Keep this field, to select or mix by. May be repeated.")
    ] = None,
    split: Annotated[str, _option("UNIT", "Where rows may be cut: sentence, paragraph, line or none.")] = "sentence",
    special_tokens: Annotated[
        str | None,
        _option("text|keep", "A spelled special token stays text, or becomes that token. End markers need a choice."),
    ] = None,
    words: Annotated[
        str | None, _option("icu|spaces", "Store where words start, for word masks in Chinese, Japanese or Thai.")
    ] = None,
    skip_title: Annotated[bool, Option("--skip-title", help="Drop each document's first paragraph.")] = False,
    workers: Annotated[int | None, _option("N", "How many processes to use.  [default: one a core]")] = None,
    format: Annotated[str | None, _option("NAME", f"{', '.join(FORMATS)}.  [default: detected]")] = None,
    document_per: Annotated[
        str | None,
        _option("UNIT", "What makes a document in plain text: file, line, paragraph or auto.  [default: file]"),
    ] = None,
    encoding: Annotated[
        str | None, _option("NAME", "The encoding of files with no byte-order mark.  [default: utf-8]")
    ] = None,
    on_error: Annotated[str, _option("fail|skip", "Stop at a bad record, or count and list it.")] = "fail",
    dedupe: Annotated[bool, Option("--dedupe", help="Drop documents whose tokens equal an earlier one's.")] = False,
    overwrite: Overwrite = False,
    append: Annotated[bool, Option("--append", help="Add to the corpus in DIR.")] = False,
    train_tokenizer: Annotated[str | None, _option("wordpiece|bpe", "Learn a tokenizer from the input.")] = None,
    vocab_size: Annotated[int | None, _option("N", "The size of the tokenizer to learn.  [default: 32768]")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "Run on this Dask cluster, over a shared file system.")] = None,
    part: Annotated[str | None, _option("I/N", "Do part I (from 0) of N; the last to end makes the corpus.")] = None,
    shard_tokens: Annotated[int, _option("N", "Start a new shard after so many tokens.")] = 1 << 28,
    max_document_bytes: Annotated[int, _option("N", "Refuse a longer document.")] = MAX_DOCUMENT_BYTES,
    max_line_bytes: Annotated[int, _option("N", "Refuse a longer line of JSON or CSV.")] = MAX_LINE_BYTES,
    max_json_depth: Annotated[int, _option("N", "Refuse JSON nested deeper.")] = MAX_JSON_DEPTH,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
) -> None:
    """Tokenize text into a corpus. Rerun it to resume."""
    options = dict(locals())
    for name in ("inputs", "output", "scheduler", "part", "quiet"):
        del options[name]
    from maskloom.building.build import build as build_corpus

    if not quiet:
        log_to_terminal()
    with _cluster(scheduler) as executor:
        corpus = build_corpus(
            [TypedPath(name) for name in inputs],
            output,
            executor=executor,
            part=_part(part),
            progress=not quiet,
            **options,
        )
    if corpus is None:
        print(f"part {part} is done; the corpus appears when all parts are")
    else:
        _report(corpus, output)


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
        client: AbstractContextManager[Any] = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Error(f"{address}: no Dask scheduler answers ({error}). Give the address that it printed.") from error
    return client


def _report(corpus: "Corpus", output: str) -> None:
    from maskloom.building.account import counted, total_account

    counts = ", ".join(counted(count, name[:-1]) for name, count in corpus.manifest["counts"].items())
    account = total_account(corpus.manifest).lines() if corpus.manifest["builds"] else []
    for line in [*account, f"{public_name(output)}: {counts}, in {counted(len(corpus.shards), 'shard')}"]:
        print(printable(line))
