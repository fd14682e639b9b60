"""The score on labelled examples: macro-F1, after each model has learnt the same ones."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from maskloom.errors import InputError
from maskloom.evaluation.comparing import classifiers
from maskloom.evaluation.comparing.candidates import Candidate
from maskloom.evaluation.comparing.compare_options import CompareOptions
from maskloom.evaluation.comparing.comparison import Score
from maskloom.evaluation.comparing.task import ScoredTask
from maskloom.evaluation.comparing.task_files import LabelledText, check_spelling
from maskloom.evaluation.comparing.word_scores import Advance

_MOST_TOKENS = 512
_FEWEST_STEPS = 100


def _wording(example: LabelledText) -> str:
    """Equal for copies, which may differ in case, spacing and punctuation, such as the marks around an entity."""
    kept = (" " if each in "<>" or unicodedata.category(each)[0] == "P" else each for each in example.text.casefold())
    return " ".join("".join(kept).split()) or example.text


def _split(examples: list[LabelledText], seed: int) -> list[list[LabelledText]]:
    from sklearn.model_selection import GroupShuffleSplit

    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(_wording(example), len(numbers)) for example in examples]
    if len(numbers) < 5:
        raise InputError("--labels: has too few different texts to hold out a fifth. Add more, or give --test-labels.")
    sides = next(GroupShuffleSplit(test_size=0.2, random_state=seed).split(groups, groups=groups))
    return [[examples[number] for number in side] for side in sides]


class LabelTask(ScoredTask):
    unit, example_unit = "macro-F1", "share of seeds that were right"

    def __init__(
        self,
        train: list[LabelledText],
        test: list[LabelledText] | None,
        candidates: Sequence[Candidate],
        options: CompareOptions,
    ) -> None:
        super().__init__()
        if test is None:
            train, test = _split(train, options.seed)
            self.notes.append("a fifth of the texts were held out for the test, each with its copies")
        known, asked = ({example.label for example in side} for side in (train, test))
        check_spelling(known | asked)
        if len(known) < 2:
            raise InputError(f"--labels: has only the class {min(known)!r} to learn. Give examples of two or more.")
        if not known & asked:
            raise InputError(
                f"the test's classes, such as {min(asked)!r}, are none of those in training, such as {min(known)!r}. "
                "Name the classes alike in both files, and check --label-field."
            )
        classes = {name: number for number, name in enumerate([*sorted(known), *sorted(asked - known)])}
        self._labels, self._truth = (np.array([classes[each.label] for each in side]) for side in (train, test))
        self._test, self._options, self._classes = test, options, len(classes)
        self.groups = list(map(_wording, test))
        self._seeds = [options.seed + number for number in range(1 if options.frozen else options.seeds)]
        steps = math.ceil(len(train) / classifiers.STEP_EXAMPLES)
        self._epochs = 1 if options.frozen else options.epochs or max(3, math.ceil(_FEWEST_STEPS / steps))
        self._rows: dict[Candidate, list[np.ndarray]] = {each: [] for each in candidates}
        cut = sum(self._add(example.text) for example in (*train, *test))
        seen = set(map(_wording, train))
        self.counts = {
            "test examples": len(test),
            "training examples": len(train),
            "classes only in test": len(asked - known),
            "test texts in training": sum(group in seen for group in self.groups),
            "texts cut short": cut,
        }
        self.notes += [f"{name}: {count:,}" for name, count in list(self.counts.items())[2:] if count]
        self.notes += [f"{name[:60]!r} is a class of the test alone" for name in sorted(asked - known)[:3]]
        if {"-1", "0"} <= known | asked:
            self.notes.append("-1 was taken for a class. If it means that there is no label, take those examples out")
        self.unit += f" over {len(asked):,} classes,"
        self.unit += " of a linear layer" if options.frozen else f" after fine-tuning, over {options.seeds} seeds"

    def _add(self, text: str) -> bool:
        """Give every model the same start of the text. Returns whether the rest was cut off."""
        end = min(len(text), 32 * _MOST_TOKENS)
        while True:
            spellings = {each: each.spell(text[:end]) for each in self._rows}
            limits = [(spelling, min(each.most_tokens, _MOST_TOKENS)) for each, spelling in spellings.items()]
            cuts = [spelling.starts[most] for spelling, most in limits if len(spelling.ids) > most]
            if not cuts:
                break
            end = min(end - 1, *cuts)
        for each, spelling in spellings.items():
            self._rows[each].append(each.framed(spelling.ids))
        return end < len(text)

    def tokens(self, candidate: Candidate) -> int:
        lengths, train = list(map(len, self._rows[candidate])), len(self._labels)
        return len(self._seeds) * (self._epochs * sum(lengths[:train]) + sum(lengths[train:]))

    def outcomes(self, candidate: Candidate, advance: Advance) -> np.ndarray:
        rows, train = self._rows[candidate], len(self._labels)
        data = rows[:train], self._labels, rows[train:]
        if self._options.frozen:
            return classifiers.probed(candidate.load(needs_head=False), *data, advance)[None]
        settings = self._epochs, self._options.learning_rate
        return np.stack(
            [
                classifiers.fine_tuned(candidate.load(needs_head=False), *data, *settings, seed, advance)
                for seed in self._seeds
            ]
        )

    def sums(self, outcomes: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """A class's F1 is twice its hits, over its true and its predicted examples. Only the test's classes count."""
        sums = np.zeros((2, (groups.max() + 1) * self._classes))
        np.add.at(sums[0], groups * self._classes + self._truth, 2 * (outcomes == self._truth))
        for classes in (outcomes, self._truth):
            np.add.at(sums[1], groups * self._classes + classes, 1)
        return sums.reshape(2, -1, self._classes).swapaxes(0, 1)[..., np.unique(self._truth)]

    def shown(self, outcomes: np.ndarray) -> np.ndarray:
        return (outcomes == self._truth).mean(0)

    def example(self, item: int) -> tuple[str, str]:
        return self._test[item].text[:400], self._test[item].label

    def score(self, outcomes: Sequence[np.ndarray], names: Sequence[str]) -> Score:
        score = super().score(outcomes, names)
        score.accuracies = [float(self.shown(each).mean()) for each in outcomes]
        score.one_class_seeds = []
        for name, each in zip(names, outcomes, strict=True):
            stuck = [seed for seed, classes in zip(self._seeds, each, strict=True) if np.ptp(classes) == 0]
            score.one_class_seeds.append(stuck)
            score.notes += [f"{name} predicted only one class with seed {seed}" for seed in stuck]
        if len(self._seeds) == 1 and not self._options.frozen and len(names) > 1:
            score.verdicts = ["no verdict" if each in ("better", "worse") else each for each in score.verdicts]
            score.notes.append("one seed can't show how much seeds differ, so the interval is too narrow to tell")
        return score
