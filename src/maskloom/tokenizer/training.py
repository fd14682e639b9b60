"""Learning a vocabulary from text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from maskloom.errors import InputError, check_int, warn
from maskloom.tokenizer import vocab_file
from maskloom.tokenizer.tokenizer import Tokenizer

_BPE_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
# The trainers' memory grows with the length of a text, and their time with the square of a word's.
_STRETCH = re.compile(r".{1,2000}(?=\s|\Z)|.{1,2000}", re.DOTALL)
_WORD_START = "\x01"
"""Marks the start of a word in training. Text can't hold it, since BERT's normalizer removes it."""
_ALPHABET_ROOM = 1 << 15


def train_tokenizer(texts: Iterable[str], kind: str, vocab_size: int) -> Tokenizer:
    """A cased WordPiece tokenizer framed like BERT's, or a byte-level BPE one framed like RoBERTa's.

    Reads `texts` once and holds each distinct word in memory. The same texts always give the same tokenizer.
    """
    vocab_size = check_int("vocab_size", vocab_size, 256 + len(_BPE_SPECIALS) if kind == "bpe" else 32, 1 << 24)
    tokenizer = (_train_bpe if kind == "bpe" else _train_wordpiece)(_stretches(texts), vocab_size)
    tokenizer.name = f"trained {kind}"
    if tokenizer.vocab_size < vocab_size:
        warn(
            f"the text holds only {tokenizer.vocab_size:,} of the {vocab_size:,} tokens asked for. Train on more text."
        )
    return tokenizer


def _stretches(texts: Iterable[str]) -> Iterator[str]:
    blank = True
    for text in texts:
        blank = blank and not text.strip()
        yield from _STRETCH.findall(text)
    if blank:
        raise InputError("there is no text to train a tokenizer on. Check the inputs and the text field.")


def _train_bpe(texts: Iterator[str], vocab_size: int) -> Tokenizer:
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    learner.decoder = decoders.ByteLevel()
    learner.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    # The mask stands for a word together with the space before it.
    specials = [tokenizers.AddedToken(token, lstrip=token == "<mask>", special=True) for token in _BPE_SPECIALS]
    options: dict[str, Any] = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    learner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    return Tokenizer(learner)


def _train_wordpiece(texts: Iterator[str], vocab_size: int) -> Tokenizer:
    """Train BPE on words with a mark at their start, and convert the result to WordPiece.

    The library's own WordPiece trainer is BPE too, but breaks ties by hash order, so its result varies.
    """
    counts = np.zeros(0x110000, np.int64)

    def counted() -> Iterator[str]:
        for text in texts:
            np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
            yield text

    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = normalizer
    learner.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.Metaspace(_WORD_START, split=False)])
    options: dict[str, Any] = {"vocab_size": vocab_size + _ALPHABET_ROOM, "show_progress": False}
    learner.train_from_iterator(counted(), trainers.BpeTrainer(**options))
    learned = learner.get_vocab()

    # Characters come first, by their counts: one that is left out makes each of its words unknown.
    pieces = dict.fromkeys(vocab_file.SPECIALS)
    for letter in sorted((piece for piece in learned if len(piece) == 1), key=lambda c: (-counts[ord(c)], c)):
        joins_words = len(splitter.pre_tokenize_str(normalizer.normalize_str("a" + letter))) == 1
        forms = [letter, "##" + letter] if joins_words else [letter]
        if letter != _WORD_START and len(pieces) + len(forms) <= vocab_size:
            pieces.update(dict.fromkeys(forms))
    for piece in sorted(learned, key=learned.__getitem__):
        letters = piece.lstrip(_WORD_START)
        if len(letters) > 1 and len(pieces) < vocab_size and all(letter in pieces for letter in letters):
            pieces[letters if letters != piece else "##" + letters] = None
    vocab = {piece: id for id, piece in enumerate(pieces)}
    definition = vocab_file.definition(vocab, "[UNK]", lowercase=False, strip_accents=None)
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition)), cls="[CLS]", sep="[SEP]")
