"""`ml.build`: its arguments and their checks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from maskloom.building.builder import Builder
from maskloom.building.corpus_folder import output_folder
from maskloom.building.unframing import known_ids_of
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import MANIFEST
from maskloom.corpus.stored import open_corpus
from maskloom.errors import OptionError, check_choice, check_flag, check_int
from maskloom.inputs.find_inputs import sources_of
from maskloom.inputs.reading import MAX_DOCUMENT_BYTES, MAX_JSON_DEPTH, MAX_LINE_BYTES, Reading
from maskloom.inputs.sentences import SPLITS
from maskloom.inputs.word_breaks import WORDS, word_boundaries
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.tokenizer import SPECIAL_TOKENS

SHARD_TOKENS = 1 << 28


def build(
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    text_field: str | None = None,
    tokens_field: str | None = None,
    dtype: str | None = None,
    id_field: str | None = None,
    keep: Sequence[str] = (),
    split: str = "sentence",
    special_tokens: str | None = None,
    words: str | None = None,
    skip_title: bool = False,
    workers: int | None = None,
    format: str | None = None,
    document_per: str | None = None,
    encoding: str | None = None,
    on_error: str = "fail",
    dedupe: bool = False,
    overwrite: bool = False,
    append: bool = False,
    train_tokenizer: str | None = None,
    vocab_size: int | None = None,
    executor: Any = None,
    part: tuple[int, int] | None = None,
    shard_tokens: int = SHARD_TOKENS,
    max_document_bytes: int = MAX_DOCUMENT_BYTES,
    max_line_bytes: int = MAX_LINE_BYTES,
    max_json_depth: int = MAX_JSON_DEPTH,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Corpus | Any:
    """Tokenize `inputs` into the folder `output`, and open it. docs/reference/building.md explains each option.

    `inputs` is a path, glob, folder or URL, a list of those, or an iterable of texts or records.
    It may hold ids that `tokenizer` has made already: see `tokens_field` and `dtype`.
    `output` may be a URL too, whose fsspec file system takes `storage_options`.
    Calling it again resumes a killed build or returns the finished corpus, also from many processes at once.
    Documents with no tokens are skipped; `corpus.manifest["builds"]` accounts for every one read.
    With `part=(i, n)` it returns None until all n parts are done.
    """
    reading = Reading(
        text_field=text_field,  # type: ignore[arg-type]
        tokens_field=tokens_field,
        dtype=dtype,
        id_field=id_field,
        keep=keep,  # type: ignore[arg-type]
        skip_title=skip_title,
        format=format,
        document_per=document_per,
        encoding=encoding,
        on_error=on_error,
        max_document_bytes=max_document_bytes,
        max_line_bytes=max_line_bytes,
        max_json_depth=max_json_depth,
    )
    check_choice("split", split, SPLITS)
    if special_tokens is not None:
        check_choice("special_tokens", special_tokens, SPECIAL_TOKENS)
    if words is not None:
        check_choice("words", words, WORDS)
        word_boundaries("", words)  # names the extra, if it is missing
    for name, flag in {"dedupe": dedupe, "overwrite": overwrite, "append": append, "progress": progress}.items():
        check_flag(name, flag)
    if overwrite and append:
        raise OptionError("--overwrite replaces a corpus and --append adds to it. Choose one.")
    if executor is not None and not hasattr(executor, "submit"):
        raise OptionError(f"executor={executor!r} must be a Dask client or a concurrent.futures executor.")
    workers = None if workers is None else check_int("workers", workers, 1)
    shard_tokens, part = check_int("shard_tokens", shard_tokens, 1), _checked_part(part)
    training = _checked_training(tokenizer, train_tokenizer, vocab_size)

    target = None
    if isinstance(output, str) and "://" in output:
        from maskloom.building import upload
        from maskloom.corpus.stored import open_remote
        from maskloom.storage.remote.remote_folder import RemoteFolder

        if append or part or executor:
            raise OptionError(
                "--append, --part and an executor need an output folder. Build in one, and copy it to the URL with "
                "manifest.json last."
            )
        output = upload.staging_folder(target := RemoteFolder(output, storage_options))
    folder = output_folder(output)
    if append and tokenizer is None and (folder / MANIFEST).exists():
        if training:
            raise OptionError("--append uses the corpus's own tokenizer. Leave out --train-tokenizer.")
        tokenizer = open_corpus(folder).tokenizer
    if tokenizer is None and not training:
        raise OptionError("a build needs a --tokenizer (a hub name or a path), or --train-tokenizer to learn one.")
    if not training:
        tokenizer = Tokenizer(tokenizer)
        reading = replace(reading, known_ids=known_ids_of(tokenizer))
    builder = Builder(
        folder=folder,
        sources=sources_of(inputs),
        reading=reading,
        tokenizer=tokenizer,
        training=training,
        split=split,
        special_tokens=special_tokens or "text",
        markers_are_text=special_tokens == "text",
        words=words,
        dedupe=dedupe,
        shard_tokens=shard_tokens,
        overwrite=overwrite,
        append=append,
        workers=workers,
        executor=executor,
        progress=progress,
    )
    if target:
        upload.build_and_upload(builder, target)
        return open_remote(target)
    if part is None:
        builder.run()
    elif not builder.run_part(part):
        return None
    return open_corpus(folder)


def _checked_part(part: Any) -> tuple[int, int] | None:
    if part is None:
        return None
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise OptionError(f"part={part!r} must be a pair: this part's number, from 0, and how many there are.")
    count = check_int("the number of parts", part[1], 1, 1_000_000)
    return check_int("part", part[0], 0, count - 1), count


def _checked_training(tokenizer: Any, kind: str | None, vocab_size: int | None) -> tuple[str, int] | None:
    if kind is None:
        if vocab_size is not None:
            raise OptionError("--vocab-size is for --train-tokenizer. Give both or neither.")
        return None
    check_choice("train_tokenizer", kind, ("wordpiece", "bpe"))
    if tokenizer is not None:
        raise OptionError("--tokenizer names a tokenizer and --train-tokenizer learns one. Choose one.")
    return kind, 32_768 if vocab_size is None else check_int("vocab_size", vocab_size, 1)
