"""`ml.evaluation.compare`. Importing this needs no torch."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from maskloom.declared import check_keywords, parameters_of, show_options
from maskloom.errors import InputError, OptionError, check_count, import_extra
from maskloom.evaluation.comparing import task_files, word_sample
from maskloom.evaluation.comparing.compare_options import CompareOptions
from maskloom.evaluation.comparing.comparison import Comparison, Score
from maskloom.markup import printable
from maskloom.models.bases import base_of
from maskloom.progress import progress_bar

if TYPE_CHECKING:
    from maskloom.evaluation.comparing.candidates import Candidate
    from maskloom.evaluation.comparing.task import ScoredTask


def compare(
    models: object,
    *,
    text: object = None,
    labels: object = None,
    test_labels: object = None,
    pairs: object = None,
    tokenizer: object = None,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Score models on the same text, labels or pairs, and compare each with the first. See docs/reference/comparing.md.

    `models` is one, a list, or a dict by name. Each is a hub name, a folder or a model. In a list or dict it may be
    (model, tokenizer); `tokenizer` is for all the rest.
    A run's folder alone brings its base. The data is whatever `ml.build` reads, and `text` may be
    a dict of such by name. Objects are left unchanged.
    """
    check_keywords("compare()", options, CompareOptions)
    settings = CompareOptions(**options)
    texts = dict(text) if isinstance(text, Mapping) else {}
    if text is not None and not isinstance(text, Mapping):
        texts["text"] = text
    if test_labels is not None and labels is None:
        raise OptionError("--test-labels needs examples to learn from. Give them as --labels.")
    if not texts and labels is None and pairs is None:
        raise OptionError(
            "nothing to compare the models on. Give --text that they were not trained on, --labels or --pairs."
        )
    for name, data in (("labels", labels), ("pairs", pairs)):
        if name in texts and data is not None:
            raise OptionError(f"{name!r} names both a text and the score of --{name}. Give the text another name.")
    for module in ("torch", "transformers", "scipy", "sklearn"):
        import_extra(module, "compare")
    from maskloom.evaluation.comparing.label_task import LabelTask
    from maskloom.evaluation.comparing.word_tasks import PairTask

    candidates = _candidates(models, tokenizer, settings)
    everyone = list(candidates.values())
    if texts or pairs is not None:
        _check_kinds(candidates, same_kind=bool(texts))
    tasks: dict[str, ScoredTask] = {}
    skips: defaultdict[str, list[object]] = defaultdict(list)
    for name, data in texts.items():
        tasks[str(name)] = _text_task(name, task_files.texts(data, settings, skips[str(name)]), everyone, settings)
    if labels is not None:
        read = partial(task_files.labelled, options=settings, skips=skips["labels"])
        train = read(labels, name="--labels")
        test = None if test_labels is None else read(test_labels, name="--test-labels")
        tasks["labels"] = LabelTask(train, test, everyone, settings)
    if pairs is not None:
        tasks["pairs"] = PairTask(task_files.pairs(pairs, settings, skips["pairs"]), everyone)
    for name in filter(skips.get, tasks):
        tasks[name].counts["bad records skipped"] = len(skips[name])
        tasks[name].notes.append(f"bad records skipped: {len(skips[name]):,}")
    scores = {name: _score(name, task, candidates, progress) for name, task in tasks.items()}
    return Comparison(list(candidates), scores)


show_options(compare, parameters_of(CompareOptions))


def _candidates(models: object, tokenizer: object, options: CompareOptions) -> dict[str, "Candidate"]:
    from maskloom.evaluation.comparing.candidates import Candidate
    from maskloom.models.loading import usable_device

    if isinstance(models, Mapping):
        given = list(models.items())
    else:
        given = [(None, model) for model in (models if isinstance(models, list | tuple) else [models])]
    if not given:
        raise OptionError("no model given. Name one or more.")
    if len(given) == 1 and isinstance(given[0][1], str | os.PathLike):
        base = base_of(os.path.expanduser(given[0][1]))
        given = [(None, base), *given] if base else given
    found, device = {}, usable_device(options.device)
    for number, (name, model) in enumerate(given, 1):
        model, own = model if isinstance(model, tuple) and len(model) == 2 else (model, tokenizer)
        candidate = Candidate(model, own, device, options.trust_remote_code)
        name = candidate.name if name is None else str(name)
        found[f"{name} ({number})" if name in found else name] = candidate
    return found


def _check_kinds(candidates: Mapping[str, "Candidate"], same_kind: bool) -> None:
    by_kind = {each.is_masked: name for name, each in candidates.items()}
    for name, each in candidates.items():
        if each.kind == "encoder-decoder":
            raise OptionError(f"{name}: is an encoder-decoder, which can't score words. Compare it on --labels alone.")
    if same_kind and len(by_kind) > 1:
        raise OptionError(
            f"{by_kind[True]} is masked and {by_kind[False]} is causal. Only one sees the text after a word, so their "
            "scores on --text don't compare. Compare them on --labels or --pairs, or each with its own kind."
        )


def _text_task(
    name: str, texts: Iterator[str], candidates: Sequence["Candidate"], options: CompareOptions
) -> "ScoredTask":
    from maskloom.evaluation.comparing.word_tasks import TextTask

    is_masked = candidates[0].is_masked
    words, context = (2000, 400) if is_masked else (50_000, 2000)  # a causal model scores a whole passage in one pass
    words, context = check_count("words", options.words or words), options.context or context
    excerpts = word_sample.draw(texts, words, context, options.seed, whole=not is_masked)
    if not excerpts:
        raise InputError(f"--text {name}: there are no words in it. Check the path and --text-field.")
    return TextTask(excerpts, candidates)


def _score(name: str, task: "ScoredTask", candidates: Mapping[str, "Candidate"], progress: bool) -> Score:
    total = sum(task.tokens(each) * each.cost for each in candidates.values())
    done, began = 0, time.monotonic()

    def advance(cost: int, tokens: int) -> None:
        nonlocal done
        done += cost * tokens
        report(done, total)

    def time_left() -> str:
        return f"{timedelta(seconds=round((time.monotonic() - began) * (total - done) / done))} left"

    say = partial(print, file=sys.stderr)
    with progress_bar(printable(name), status=time_left, say=say, enabled=progress) as report:
        outcomes = [task.outcomes(each, partial(advance, each.cost)) for each in candidates.values()]
    return task.score(outcomes, list(candidates))
