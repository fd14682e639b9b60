"""`clean=True`: the training data without what a scan finds."""

import copy

import numpy as np

from maskloom.corpus import Corpus
from maskloom.corpus.stored import open_corpus
from maskloom.errors import OptionError, log
from maskloom.scanning.cleaning import COPY, OVERLAP, conditions_for, drop_lines, failing
from maskloom.scanning.scan import scan
from maskloom.stream.mix import Data, Mix, corpora_of, parts_of
from maskloom.training.run_state import Conditions


def cleaned(data: Data, earlier: Conditions, progress: bool) -> tuple[Data, Conditions]:
    """A run keeps its `earlier` conditions, whatever its corpus has been scanned against since."""
    if len(corpora_of(data)) < len(parts_of(data)):
        raise OptionError("--clean works on documents, and this data is records. Leave it out, or give the text.")
    parts, conditions, wholes = {}, {}, {}
    for name, corpus in corpora_of(data).items():
        if corpus.stored not in wholes:
            wholes[corpus.stored] = _scanned(corpus, progress)
        corpus = copy.copy(corpus)
        corpus.added = wholes[corpus.stored].added
        conditions[name] = earlier.get(name) or conditions_for(corpus)
        failed = failing(corpus, conditions[name])
        is_kept = ~np.logical_or.reduce(list(failed.values()))
        if not is_kept.any():
            counts = "; ".join(f"{column}: {amount}" for column, amount in drop_lines(corpus, failed))
            raise OptionError(f"--clean would leave nothing of {name or 'this text'} ({counts}). Train without it.")
        for column, amount in drop_lines(corpus, failed) if progress else ():
            log.info("--clean leaves out%s, %s: %s", name and f" of {name}", column, amount)
        parts[name] = corpus if is_kept.all() else corpus.select(is_kept)
    if not isinstance(data, Mix):
        return parts[""], conditions
    mix = copy.copy(data)
    mix.parts = {name: (parts[name], weight) for name, (_, weight) in data.parts.items()}
    return mix, conditions


def _scanned(corpus: Corpus, progress: bool) -> Corpus:
    """The whole of which this may be a view. It is scanned unless it has been."""
    whole = open_corpus(corpus.path) if corpus.path else corpus
    if whole.stored.digest != corpus.stored.digest:
        raise OptionError(f"{corpus.path}: has changed since it was opened. Open it again.")
    for name in (name for name in whole.added.names if name.startswith(OVERLAP)):
        whole.read_column(name)  # refuses a stale one, since only the user can name that test data again
    return whole if COPY in whole.columns else scan(whole, progress=progress)
