"""Text that rows can't be trained on: mostly unknown tokens, or words to mask that its tokens don't tell apart."""

from collections.abc import Iterator, Mapping

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.rows.text_checks import SAMPLED_DOCUMENTS, sample_documents
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.token_flags import UNSPACED

_PLACES = (np.arange(1024) * (5**0.5 - 1) / 2) % 1
"""Spread over [0, 1), however few of them are taken."""
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def misfits(parts: Mapping[str, Corpus], uses_words: bool) -> Iterator[tuple[str, str]]:
    """The digest of each part that does not suit, and what is wrong with it.

    Held-out text is spared: it may be a document or two, which say nothing of the rest.
    """
    parts = {name: corpus for name, corpus in parts.items() if not any(held_out for *_, held_out in corpus.splits)}
    remote = [name for name, corpus in parts.items() if corpus.stored.is_remote and not corpus.has_words]
    fetched = set(remote[:: -(-len(remote) // SAMPLED_DOCUMENTS) or 1])
    for name, corpus in parts.items():
        what = f"the Mix part {name!r}" if name else corpus.location or "this corpus"
        if (share := _unknown_share(corpus)) > 0.5:
            without = "leave the part out, or give it a weight of 0" if name else "select other documents with `where`"
            problem = (
                f"{share:.0%} of the tokens of {what} are the unknown token, so there is little to learn from it. "
                f"Build with a tokenizer that knows its language (or --train-tokenizer), or {without}."
            )
            yield corpus.digest, problem
        if not uses_words or corpus.has_words or (corpus.stored.is_remote and name not in fetched):
            continue
        if corpus.stored.is_remote:
            documents = sample_documents(corpus, max(4, 32 // len(remote)))
            tokens = np.concatenate([np.empty(0, np.int64), *(document[:256] for document in documents)])
        else:
            tokens = _sample(corpus)
        if _is_unspaced(tokens, corpus.tokenizer):
            problem = (
                f"most of {what} is in a script without spaces, such as Chinese or Thai, so a masked word would be "
                'one character or a whole phrase. Build with words="icu" (--words icu), or with words="spaces" if the '
                'text is already segmented. Or mask tokens, with unit="token" and no word_weights.'
            )
            yield corpus.digest, problem


def _unknown_share(corpus: Corpus) -> float:
    """The build's count settles most cases. It is all that a remote corpus is judged by, to spare requests."""
    tokenizer, builds = corpus.tokenizer, corpus.manifest.get("builds", ())
    if not tokenizer.count_unknown(np.array([tokenizer.unk_id])):
        return 0
    unknown, total = (sum(build["account"][key] for build in builds) for key in ("unknown_tokens", "tokens"))
    if corpus.stored.is_remote or (total and (corpus.selected is None or not unknown)):
        return unknown / total if total and corpus.selected is None else 0
    tokens = _sample(corpus)
    return tokenizer.count_unknown(tokens) / max(1, len(tokens))


def _is_unspaced(tokens: np.ndarray, tokenizer: Tokenizer) -> bool:
    unspaced = tokenizer.token_flags.take(tokens, mode="clip") & UNSPACED > 0
    if 4 * unspaced.sum() <= len(tokens):
        return False
    # A bare space, or the last bytes of a character, is in no script.
    others = [id for id in tokens[~unspaced].tolist() if id < tokenizer.vocab_size]
    return bool(unspaced.sum() > sum(bool(tokenizer.spellings[id].lstrip(_CONTINUATIONS)) for id in others))


def _sample(corpus: Corpus) -> np.ndarray:
    """Some 1,000 tokens of a local corpus, unchecked. A side of a split is sampled as if it were the whole."""
    count = len(corpus.stored if corpus.selected is None else corpus.selected)
    numbers = np.arange(count) if count <= 64 else np.sort((_PLACES[:64] * count).astype(np.int64))
    runs = []
    for shard, _, documents in corpus.stored.by_shard(numbers if corpus.selected is None else corpus.selected[numbers]):
        starts, ends = shard.sentences.take(shard.documents[[documents, documents + 1]], mode="clip")
        runs.append((shard.tokens, starts, np.clip(ends - starts, 0, shard.num_tokens)))
    total, found = sum(lengths.sum() for *_, lengths in runs), [np.empty(0, np.int64)]
    for tokens, starts, lengths in runs:
        if size := lengths.sum():
            places = (_PLACES[: len(_PLACES) * size // total] * size).astype(np.int64)
            owners = np.searchsorted(np.cumsum(lengths), places, "right")
            found.append(tokens.take(places + (starts + lengths - np.cumsum(lengths))[owners], mode="clip"))
    return np.concatenate(found)
