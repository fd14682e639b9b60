"""Text that rows can't be trained on: mostly unknown tokens, or words to mask that its tokens don't tell apart."""

from collections.abc import Iterator, Mapping

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.sampling import part_samplers, unknown_share
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.token_flags import UNSPACED

_CONTINUATIONS = bytes(range(0x80, 0xC0))


def misfits(parts: Mapping[str, Corpus], uses_words: bool) -> Iterator[tuple[str, str]]:
    """The digest of each part that does not suit, and what is wrong with it.

    Held-out text is spared: it may be a document or two, which say nothing of the rest.
    """
    parts = {name: corpus for name, corpus in parts.items() if not any(held_out for *_, held_out in corpus.splits)}
    samplers = part_samplers({name: corpus for name, corpus in parts.items() if uses_words and not corpus.has_words})
    for name, corpus in parts.items():
        what = f"the Mix part {name!r}" if name else corpus.location or "this corpus"
        share = unknown_share(corpus)
        if share > 0.5:
            without = "leave the part out, or give it a weight of 0" if name else "select other documents with `where`"
            problem = (
                f"{share:.0%} of the tokens of {what} are the unknown token, so there is little to learn from it. "
                f"Build with a tokenizer that knows its language (or --train-tokenizer), or {without}."
            )
            yield corpus.digest, problem
        if name in samplers and _is_unspaced(samplers[name](), corpus.tokenizer):
            problem = (
                f"most of {what} is in a script without spaces, such as Chinese or Thai, so a masked word would be "
                'one character or a whole phrase. Build with words="icu" (--words icu), or with words="spaces" if the '
                'text is already segmented. Or mask tokens, with unit="token" and no word_weights.'
            )
            yield corpus.digest, problem


def _is_unspaced(tokens: np.ndarray, tokenizer: Tokenizer) -> bool:
    unspaced = tokenizer.token_flags.take(tokens, mode="clip") & UNSPACED > 0
    if 4 * unspaced.sum() <= len(tokens):
        return False
    # A bare space, or the last bytes of a character, is in no script.
    others = [id for id in tokens[~unspaced].tolist() if id < tokenizer.vocab_size]
    return bool(unspaced.sum() > sum(bool(tokenizer.spellings[id].lstrip(_CONTINUATIONS)) for id in others))
