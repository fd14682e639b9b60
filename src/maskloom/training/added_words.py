"""`add_words`: learning them from the training side of the data, and giving them to the model."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from maskloom.corpus import Corpus
from maskloom.errors import OptionError, warn
from maskloom.inputs.sniff import suffix_of
from maskloom.stream.mix import Data, Mix, corpora_of
from maskloom.tokenizer.new_words import Spelling, Word, with_merges
from maskloom.tokenizer.tokenizer import same_vocabulary
from maskloom.training.model import ModelSource
from maskloom.training.run_state import AddedWords

SAMPLE_TOKENS, SAMPLE_DOCUMENTS = 10_000_000, 100_000
PASSAGE_TOKENS, LEAST_PASSAGES = 2048, 3
MANY_SOURCES = 20
"""A word counts once it is in so many passages and, where there are many sources, in as many of those. So what one
record or file alone holds stays out of the shared tokenizer, unless that is most of the text."""
_PLAIN_TEXT = (".txt", ".md", ".rst", ".text")


def add_words(source: ModelSource, training: Data, asked: int, earlier: AddedWords | None) -> AddedWords:
    corpora = corpora_of(training)
    if not corpora:
        raise OptionError("add_words learns from documents, and records hold finished rows. Give the text or a corpus.")
    own = next(iter(corpora.values())).tokenizer
    assert source.tokenizer is not None
    spelling = Spelling(own if same_vocabulary(own, source.tokenizer) else source.tokenizer)  # with the data's roles
    words = AddedWords(asked=asked, tokenizer=spelling.tokenizer.digest)
    if earlier is not None and (earlier.asked, earlier.tokenizer) == (asked, words.tokenizer):
        words = earlier
    else:
        words.merges = spelling.learn(_counts(spelling, training), asked)
    if not words.merges:
        raise OptionError(
            f"add_words={asked} finds nothing to add: a new token must be part of a word of several pieces that is in "
            f"{LEAST_PASSAGES} documents. Give more text or a greater number, or leave it out."
        )
    larger, old_pieces = with_merges(spelling, words.merges)
    if len(old_pieces) < asked and words is not earlier:
        warn(f"add_words={asked}, but the text has only {len(old_pieces):,} tokens to add. Those are added.")
    source.add_words(larger, old_pieces)
    return words


def _counts(spelling: Spelling, training: Data) -> Counter[Word]:
    """Each part counts by its share of the Mix, whatever its size."""
    shares, weights = training.shares if isinstance(training, Mix) else {"": 1.0}, Counter[Word]()
    for name, corpus in corpora_of(training).items():
        passages = {ids.tobytes(): (source, ids) for source, ids in _passages(corpus, shares[name])}  # without copies
        sources: dict[object, list[np.ndarray]] = {}
        for source, ids in passages.values():
            sources.setdefault(source, []).append(ids)
        counts = spread = spelling.count(ids for _, ids in passages.values())
        if MANY_SOURCES <= len(sources) < len(passages):
            spread = spelling.count(map(np.concatenate, sources.values()))
        weight = round(2**40 * shares[name] / max(1, sum(len(ids) for _, ids in passages.values())))
        weights.update({word: count * weight for word, count in counts.items() if spread[word] >= LEAST_PASSAGES})
    return weights


def _passages(corpus: Corpus, share: float) -> Iterator[tuple[object, np.ndarray]]:
    """Each with its source: its record, or the file of plain text that was cut into documents."""
    tokens = share * SAMPLE_TOKENS
    count = min(
        len(corpus), int(share * SAMPLE_DOCUMENTS), max(100, int(len(corpus) * tokens / max(1, corpus.num_tokens)))
    )
    for document in (number * len(corpus) // count for number in range(count)):
        ids, file = corpus[document][: int(tokens)], corpus.origin(document).file
        source = file if file and suffix_of(file) in _PLAIN_TEXT else document
        yield from ((source, passage) for passage in np.array_split(ids, max(1, len(ids) // PASSAGE_TOKENS)))
