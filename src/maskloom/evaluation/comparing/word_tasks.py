"""The two scores that hide words: bits per byte of a text, and minimal pairs."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from maskloom.evaluation.comparing.candidates import Candidate
from maskloom.evaluation.comparing.task import ScoredTask, ratio_sums
from maskloom.evaluation.comparing.word_sample import Excerpt, word_ends
from maskloom.evaluation.comparing.word_scores import NOT_SCORED, Advance, Question, log_probabilities, tokens_needed

_MOST_LEFT_OUT = 0.1
_FEW_DOCUMENTS = 5
_TIE = 1e-4
"""In nats. Sums of float32 scores that are closer than this may differ only by rounding."""


class ScoredWord(NamedTuple):
    excerpt: Excerpt
    start: int
    end: int


class WordTask(ScoredTask):
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        super().__init__()
        self._candidates = candidates
        self._questions: dict[Candidate, list[Question]] = {each: [] for each in candidates}
        self._folds_case = any(each.folds("A", "a") for each in candidates)
        self._folds_accents = any(each.folds("é", "e") for each in candidates)
        folded = [name for name, folds in (("case", self._folds_case), ("accents", self._folds_accents)) if folds]
        if folded:
            self.notes.append(f"the text's {' and '.join(folded)} were folded for every model, as a tokenizer does so")

    def tokens(self, candidate: Candidate) -> int:
        return tokens_needed(candidate, self._questions[candidate])

    def _folded(self, excerpt: Excerpt) -> Excerpt:
        characters = [_fold(each, self._folds_case, self._folds_accents) for each in excerpt.text]
        ends = np.cumsum(list(map(len, characters)))[excerpt.ends - 1]
        return excerpt._replace(text="".join(characters), ends=ends)

    def _answers(self, candidate: Candidate, advance: Advance) -> list[np.ndarray]:
        return log_probabilities(candidate.load(needs_head=True), candidate, self._questions[candidate], advance)

    def _account(self, name: str, scored: int, left_out: int, reason: str) -> None:
        self.counts |= {name: scored, "left_out": left_out}
        self.is_fair = left_out <= _MOST_LEFT_OUT * (scored + left_out)
        if left_out:
            note = f"{left_out:,} of {scored + left_out:,} {name} were left out for every model, as {reason}"
            self.notes.append(note if self.is_fair else f"{note}. Past a tenth there is no verdict")


@cache
def _fold(character: str, case: bool, accents: bool) -> str:
    """One character at a time, as tokenizers do it: they know no final sigma."""
    folded = character.lower() if case else character
    if accents:
        parts = (part for part in unicodedata.normalize("NFD", folded) if unicodedata.category(part) != "Mn")
        folded = unicodedata.normalize("NFC", "".join(parts))
    return folded


class TextTask(WordTask):
    unit, example_unit, is_share = "bits per byte", "bits", False

    def __init__(self, excerpts: Sequence[Excerpt], candidates: Sequence[Candidate]) -> None:
        super().__init__(candidates)
        self._words: list[ScoredWord] = []
        self._is_masked = candidates[0].is_masked
        drawn = sum(int(excerpt.is_drawn.sum()) for excerpt in excerpts)
        left_out = sum(self._add(self._folded(excerpt)) for excerpt in excerpts)
        self._bytes = np.array([len(self._text(word).encode()) for word in self._words])
        self._account("words", drawn - left_out, left_out, "a tokenizer can't spell them")
        self.groups = [word.excerpt.document for word in self._words]
        self.counts["documents"] = len(set(self.groups))
        if 0 < self.counts["documents"] < _FEW_DOCUMENTS and len(candidates) > 1:
            self.groups = [word.excerpt.text for word in self._words]
            self.notes.append("the documents are few, so the interval is by passage, and holds for these alone")

    def _add(self, excerpt: Excerpt) -> int:
        """Ask every model for the drawn words. Returns how many of them had to be left out."""
        if not excerpt.is_drawn.any():
            return 0
        spellings = {each: each.spell(excerpt.text) for each in self._candidates}
        if any(len(spelling.ids) > each.most_tokens for each, spelling in spellings.items()):
            return sum(map(self._add, excerpt.halves())) if len(excerpt.ends) > 1 else 1
        # Where any model's token runs from one word into the next, the two are one word for all.
        is_inside = np.zeros(len(excerpt.text) + 1, bool)
        for spelling in spellings.values():
            for start, end in zip(spelling.starts, spelling.ends, strict=True):
                is_inside[start + 1 : end] = True
        ends = np.unique(excerpt.ends[~is_inside[excerpt.ends]])
        drawn = np.searchsorted(ends, excerpt.ends[excerpt.is_drawn])
        words, scored = {}, np.unique(drawn)
        for each, spelling in spellings.items():
            words[each] = np.searchsorted(ends[:-1], spelling.starts, "right")
            if self._is_masked:  # WordPiece pays nothing for line breaks, so no model does
                words[each][spelling.is_gap] = NOT_SCORED
            scored = np.setdiff1d(np.intersect1d(scored, words[each]), np.searchsorted(ends, spelling.lost, "right"))
        for each, spelling in spellings.items():
            items = len(self._words) + np.searchsorted(scored, words[each])
            question = Question(spelling.ids, np.where(np.isin(words[each], scored), items, NOT_SCORED))
            self._questions[each] += [question] if len(scored) else []
        self._words += [ScoredWord(excerpt, ends[word - 1] if word else 0, ends[word]) for word in scored]
        return int(np.isin(drawn, scored, invert=True).sum())

    def _text(self, word: ScoredWord) -> str:
        text = word.excerpt.text[word.start : word.end]
        return text.strip() if self._is_masked else text

    def outcomes(self, candidate: Candidate, advance: Advance) -> np.ndarray:
        bits = np.zeros(len(self._words))
        for (_, words), answer in zip(self._questions[candidate], self._answers(candidate, advance), strict=True):
            np.subtract.at(bits, words[words != NOT_SCORED], answer[words != NOT_SCORED] / math.log(2))
        return bits[None]

    def sums(self, outcomes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return ratio_sums(outcomes, self._bytes, groups)

    def shown(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes[0]

    def example(self, item: int) -> tuple[str, str]:
        excerpt, start, end = self._words[item]
        return " ".join(excerpt.text[max(0, start - 80) : end + 80].split()), excerpt.text[start:end].strip()


class PairTask(WordTask):
    unit, example_unit = "share of pairs", "nats for the good one"

    def __init__(self, pairs: Sequence[tuple[str, str]], candidates: Sequence[Candidate]) -> None:
        super().__init__(candidates)
        self._pairs = []
        for pair in pairs:
            asked = [list(self._ask(sentence)) for sentence in pair if sentence]
            if sum(map(len, asked)) == 2 * len(candidates):
                self._pairs.append(pair)
                for each, good, bad in zip(candidates, *asked, strict=True):
                    self._questions[each] += good, bad
        self.groups = self._pairs
        reason = "a tokenizer can't spell them, or they are empty or too long"
        self._account("pairs", len(self._pairs), len(pairs) - len(self._pairs), reason)

    def _ask(self, sentence: str) -> Iterator[Question]:
        """For each model that can score all of the sentence."""
        ends = word_ends(sentence, bare=True)
        excerpt = self._folded(Excerpt(0, sentence, ends, np.ones(len(ends), bool)))
        for each in self._candidates:
            spelling = each.spell(excerpt.text)
            if not len(spelling.lost) and 0 < len(spelling.ids) <= each.most_tokens:
                # A token begins a word unless the one before it reaches into that word, as "'t" does.
                firsts = np.searchsorted(excerpt.ends, spelling.starts, "right")
                lasts = np.maximum(firsts, np.searchsorted(excerpt.ends, spelling.ends))
                yield Question(spelling.ids, np.append(0, np.cumsum(firsts[1:] > lasts[:-1])))

    def outcomes(self, candidate: Candidate, advance: Advance) -> np.ndarray:
        answers, questions = self._answers(candidate, advance), self._questions[candidate]
        margins = np.zeros(len(self._pairs))
        for number, (good, bad) in enumerate(zip(answers[::2], answers[1::2], strict=True)):
            same_ids = np.array_equal(questions[2 * number].ids, questions[2 * number + 1].ids)
            # A model to which all tokens are alike has no preference, though the shorter sum would be higher.
            if not (same_ids or np.ptp([*good, *bad]) < _TIE):
                margins[number] = good.sum() - bad.sum()
        return margins[None]

    def sums(self, outcomes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        return ratio_sums(np.heaviside(outcomes - _TIE, 0), np.ones(len(groups)), groups)

    def shown(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes[0]

    def example(self, item: int) -> tuple[str, str]:
        good, bad = self._pairs[item]
        return good, f"not: {bad}"
