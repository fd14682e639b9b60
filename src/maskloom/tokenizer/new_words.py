"""Adds tokens to a WordPiece or BPE vocabulary, by joining its pieces as BPE would have gone on to do.

Everything here works on ids, so it needs a corpus and not the text that it was built from.
"""

import heapq
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import msgspec
import numpy as np
import tokenizers

from maskloom.errors import OptionError
from maskloom.tokenizer.definition import Definition, steps
from maskloom.tokenizer.identity import digest_of
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary
from maskloom.tokenizer.vocabulary import Vocabulary

Word = tuple[int, ...]
Merge = tuple[int, int]
"""Two ids that become the next new one."""


class Spelling:
    """Finds a tokenizer's words in its ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, definition = tokenizer, msgspec.json.decode(tokenizer.json)
        self.vocabulary = vocabulary = Vocabulary(definition)
        self.kind = definition["model"].get("type")
        if not _can_grow(definition, vocabulary):
            raise OptionError(
                f"add_words extends a WordPiece or BPE vocabulary that marks where words begin or end, and "
                f"{tokenizer.name} is {'a BPE without such marks' if self.kind == 'BPE' else self.kind}. Leave it out, "
                "or learn a whole vocabulary for a new model, with `maskloom build --train-tokenizer bpe`."
            )
        for step in steps(definition["pre_tokenizer"]):  # a group is from within a text, so it gets no leading space
            step |= {"add_prefix_space": False} if step["type"] == "ByteLevel" else {}
            step |= {"prepend_scheme": "never"} if step["type"] == "Metaspace" else {}
        self._library = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
        self._opens = np.array([surface[:1].isspace() for surface in vocabulary.surfaces])
        self._closes = np.array([bool(vocabulary.suffix) and text.endswith(b" ") for text in vocabulary.surfaces])
        self._opens[list(vocabulary.added)] = self._closes[list(vocabulary.added)] = True

    def groups(self, tokens: np.ndarray, starts: np.ndarray) -> tuple[list[bytes], np.ndarray]:
        """The ids from each space, or each of `starts`, to the next, as uint32's bytes; and where those begin."""
        is_edge = np.append(self._opens[tokens], True) | np.append(True, self._closes[tokens])
        is_edge[starts] = True
        edges, data = np.flatnonzero(is_edge), tokens.astype("<u4").tobytes()
        return [data[start:end] for start, end in pairwise((4 * edges).tolist())], edges

    def words(self, group: bytes) -> list[tuple[str, Word]]:
        """A group's words, as the vocabulary spells them and as ids. None, if they would not give back these ids."""
        ids, splitter = np.frombuffer(group, "<u4").tolist(), self._library.pre_tokenizer
        if len(ids) < 2:
            return []
        text = b"".join(self.vocabulary.surfaces[id] for id in ids).decode(errors="replace")
        text = text.replace(" ", self.vocabulary.space or " ")
        texts = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        words = [(word, tuple(token.id for token in self._library.model.tokenize(word))) for word in texts]
        return words if [id for _, word in words for id in word] == ids else []

    def count(self, passages: Iterable[np.ndarray]) -> Counter[Word]:
        """How many passages hold each run of tokens that are all letters. So no number ever becomes a token."""
        is_letters = list(map(self._is_letters, range(self.tokenizer.vocab_size)))

        @lru_cache(1 << 20)
        def runs(group: bytes) -> list[Word]:
            found = (each for _, word in self.words(group) for each in groupby(word, is_letters.__getitem__))
            return [tuple(run) for are_letters, run in found if are_letters]

        counts: Counter[Word] = Counter()
        for tokens in passages:
            counts.update({run for group in set(self.groups(tokens, tokens[:0])[0]) for run in runs(group)})
        return counts

    def _is_letters(self, id: int) -> bool:
        if id in self.vocabulary.added or self.vocabulary.pieces[id].startswith("<0x"):
            return False
        text = self.vocabulary.surfaces[id].decode(errors="ignore").strip(" ")  # a token may hold part of a letter
        return all(unicodedata.category(letter)[0] in "LM" for letter in text)

    def missing_letters(self) -> dict[str, list[int]]:
        """The one-letter pieces that WordPiece needs in order to end any word that it knew, and the ids that hold each.

        It takes the longest piece and never goes back: with `abc` added, `ab ##cd` needs `##d`.
        """
        vocabulary, splitter, missing = self.vocabulary, self._library.pre_tokenizer, defaultdict(list)
        for id, piece in enumerate(vocabulary.pieces if self.kind == "WordPiece" else ()):
            text = piece.removeprefix(vocabulary.prefix)
            inner = text[1:] if text == piece else text
            lacking = [
                vocabulary.prefix + letter for letter in inner if vocabulary.prefix + letter not in vocabulary.ids
            ]
            if lacking and id not in vocabulary.added and not (splitter and splitter.pre_tokenize_str(text)[1:]):
                for letter in lacking:
                    missing[letter].append(id)
        return missing

    def joined(self, first: str, second: str) -> str:
        return first + second.removeprefix(self.vocabulary.prefix)

    def learn(self, counts: Mapping[Word, int], wanted: int) -> list[Merge]:
        """Join the commonest pair, again and again, for so many new tokens. The same counts give the same merges."""
        wanted, pieces = wanted - len(self.missing_letters()), list(self.vocabulary.pieces)
        words, weights, taken = list(map(list, counts)), list(counts.values()), set(pieces)
        pairs: Counter[Merge] = Counter()
        holders: defaultdict[Merge, set[int]] = defaultdict(set)

        def tally(number: int, sign: int) -> None:
            for pair in pairwise(words[number]):
                pairs[pair] += sign * weights[number]
                holders[pair].add(number)

        for number in range(len(words)):
            tally(number, 1)
        queue, merges = sorted((-count, pair) for pair, count in pairs.items()), list[Merge]()
        while queue and len(merges) < wanted:
            count, pair = heapq.heappop(queue)
            piece = self.joined(pieces[pair[0]], pieces[pair[1]])
            if not pairs[pair] or piece in taken:
                continue
            if pairs[pair] != -count:  # it has fallen since it was queued
                heapq.heappush(queue, (-pairs[pair], pair))
                continue
            new, numbers = len(pieces), holders.pop(pair)
            for number in numbers:
                tally(number, -1)
                words[number] = _with_merge(words[number], pair, new)
                tally(number, 1)
            for fresh in {each for number in numbers for each in pairwise(words[number]) if new in each}:
                heapq.heappush(queue, (-pairs[fresh], fresh))
            pieces.append(piece)
            taken.add(piece)
            merges.append(pair)
        return merges


def _with_merge(word: list[int], pair: Merge, new: int) -> list[int]:
    merged: list[int] = []
    for id in word:
        if merged and (merged[-1], id) == pair:
            merged[-1] = new
        else:
            merged.append(id)
    return merged


def with_merges(spelling: Spelling, merges: Sequence[Merge]) -> tuple[Tokenizer, list[list[int]]]:
    """The larger tokenizer, whose new ids follow the old ones; and the old ids that each new one is made of."""
    old = spelling.tokenizer
    pieces, parts = list(spelling.vocabulary.pieces), [[id] for id in range(old.vocab_size)]
    for first, second in merges:
        pieces.append(spelling.joined(pieces[first], pieces[second]))
        parts.append(parts[first] + parts[second])
    letters = spelling.missing_letters()
    pieces += letters
    definition: Definition = msgspec.json.decode(old.json)
    model = definition["model"]
    # The library numbers special tokens from the vocabulary's end, unless they are in it.
    model["vocab"] = {piece: id for id, piece in enumerate(pieces) if piece}
    if spelling.kind == "BPE":
        written = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [*written, *([pieces[first], pieces[second]] for first, second in merges)]
    json, description = msgspec.json.encode(definition), old.describe()
    description |= {"digest": digest_of(json, description["roles"]), "vocab_size": len(pieces)}
    larger = Tokenizer.restore(f"{old.name} with added words", description, json.decode())
    return larger, [*parts[old.vocab_size :], *letters.values()]


def has_more_words(larger: Tokenizer, old: Tokenizer) -> bool:
    """Whether `larger` is `old` with more pieces, so that it spells some words otherwise. Added tokens don't count."""
    if larger.vocab_size <= old.vocab_size or not same_vocabulary(old, larger, may_add=True):
        return False
    definition = msgspec.json.decode(larger.json)
    vocabulary = Vocabulary(definition)
    return _can_grow(definition, vocabulary) and not vocabulary.added >= set(range(old.vocab_size, larger.vocab_size))


def _can_grow(definition: Definition, vocabulary: Vocabulary) -> bool:
    marks_words = vocabulary.prefix or vocabulary.suffix or vocabulary.space or vocabulary.byte_level
    return definition["model"].get("type") in ("WordPiece", "BPE") and bool(marks_words)


class Respelling:
    """Turns the ids of the `old` tokenizer into those of the `new`, which `has_more_words`."""

    def __init__(self, old: Tokenizer, new: Tokenizer) -> None:
        self.old, self.new, self.spelling = old, new, Spelling(old)
        self._model = tokenizers.Tokenizer.from_str(new.json).model
        self._sizes = np.array(list(map(len, Vocabulary(msgspec.json.decode(new.json)).surfaces)))
        self._respelled = lru_cache(1 << 20)(self._respell)

    def _respell(self, group: bytes) -> bytes:
        ids = [token.id for word, _ in self.spelling.words(group) for token in self._model.tokenize(word)]
        return np.array(ids, "<u4").tobytes() or group

    def respell(self, tokens: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids that the new tokenizer gives this text, and where its sentences' `starts` then are."""
        groups, edges = self.spelling.groups(tokens, starts)
        groups = list(map(self._respelled, groups))
        new_edges = np.cumsum([0, *map(len, groups)]) // 4
        return np.frombuffer(b"".join(groups), "<u4"), new_edges[np.searchsorted(edges, starts)]

    def places(self, tokens: np.ndarray) -> np.ndarray:
        """Where each token starts in the text, in bytes. Old and new ids of one text agree on that."""
        return np.cumsum(self._sizes[tokens]) - self._sizes[tokens]
