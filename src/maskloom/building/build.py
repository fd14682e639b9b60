"""`ml.build`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskloom.building import upload
from maskloom.building.builder import Builder
from maskloom.building.corpus_folder import output_folder
from maskloom.building.settings import BuildSettings
from maskloom.building.unframing import known_ids_of
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import MANIFEST
from maskloom.corpus.stored import open_corpus, open_remote
from maskloom.declared import check_keywords, parameters_of, show_options
from maskloom.errors import OptionError
from maskloom.inputs.find_inputs import sources_of
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.tokenizer import Tokenizer


def build(inputs: Any, output: str | os.PathLike[str], **options: Any) -> Corpus | Any:
    """Tokenize `inputs` into the folder `output`, and open it. docs/reference/building.md explains each option.

    `inputs` is a path, glob, folder or URL, a list of those, or an iterable of texts or records.
    It may hold ids that `tokenizer` has made already: see `tokens_field` and `dtype`.
    `output` may be a URL too, whose fsspec file system takes `storage_options`.
    Calling it again resumes a killed build or returns the finished corpus, also from many processes at once.
    Documents with no tokens are skipped; `corpus.manifest["builds"]` accounts for every one read.
    With `part=(i, n)` it returns None until all n parts are done.
    """
    check_keywords("build", options, BuildSettings)
    settings, target = BuildSettings(**options), None
    if isinstance(output, str) and "://" in output:
        if settings.append or settings.part or settings.executor:
            raise OptionError(
                "--append, --part and an executor need an output folder. Build in one, and copy it to the URL with "
                "manifest.json last."
            )
        target = RemoteFolder(output, settings.storage_options)
        output = upload.staging_folder(target)
    folder = output_folder(output)
    tokenizer, reading = _tokenizer_of(settings, folder), settings.reading
    if tokenizer is not None:
        reading = replace(reading, known_ids=known_ids_of(tokenizer))
    builder = Builder(folder, sources_of(inputs), settings, reading, tokenizer)
    if target:
        upload.build_and_upload(builder, target)
        return open_remote(target)
    if settings.part is None:
        builder.build()
    elif not builder.build_part():
        return None
    return open_corpus(folder)


show_options(build, parameters_of(BuildSettings))


def _tokenizer_of(settings: BuildSettings, folder: Path) -> Tokenizer | None:
    """None if one is to be learned."""
    if settings.append and settings.tokenizer is None and (folder / MANIFEST).exists():
        if settings.train_tokenizer:
            raise OptionError("--append uses the corpus's own tokenizer. Leave out --train-tokenizer.")
        return open_corpus(folder).tokenizer
    if settings.tokenizer is None and not settings.train_tokenizer:
        raise OptionError("a build needs a --tokenizer (a hub name or a path), or --train-tokenizer to learn one.")
    return None if settings.train_tokenizer else Tokenizer(settings.tokenizer)
