"""Passages whose last token or word is to be predicted."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from maskloom.batch import IGNORE, Batch
from maskloom.corpus import Corpus
from maskloom.errors import InputError, OptionError, check_choice, check_flag, check_int, warn
from maskloom.evaluation.batches import Batches, View, padded
from maskloom.evaluation.passages import Document, documents, encode, in_batches, opened, reading_of
from maskloom.frameworks.convert import Array, Device
from maskloom.tokenizer import Tokenizer


class _Row(NamedTuple):
    passage: int
    ids: np.ndarray
    labels: np.ndarray
    first_logit: int


class LastTokenLoader(Batches):
    """Batches in which `logits[row, label_indices[row]]` predicts `labels[row]`.

    `data` is what `ml.build` takes (plain text has a passage a line), lists of ids, or a Corpus; `reading` is `build`'s
    options for reading it. A batch has int64 `input_ids` and `attention_mask` [B, L], padded on the right; `labels` and
    `label_indices`, [B] for a token and [B, K] for a word, with label -100 in unused slots; and `passages` [B], each
    row's place in the input.

    Rows are grouped by length. With `pad_to` they keep their order and every batch has one shape: the last is filled up
    with rows whose passage is -1 and whose label is -100.

    `masked` rows show mask tokens in place of the target; causal rows end before its last token. The default is masked
    if the tokenizer has a mask token and closes its sequences. `ending` is text to put after the masks. It defaults to
    "." if most passages stop at a word, since BERT would otherwise fill the last place with punctuation.
    """

    def __init__(
        self,
        data: Any,
        tokenizer: Any = None,
        batch_size: int = 1,
        seq_len: int = 512,
        target: str = "token",
        pad_to: int | None = None,
        pad_id: int | None = None,
        device: Device = None,
        *,
        masked: bool | None = None,
        ending: str | None = None,
        limit: int | None = None,
        framework: str = "torch",
        **reading: Any,
    ) -> None:
        check_choice("target", target, ("token", "word"))
        self.target = target
        self.pad_to = None if pad_to is None else check_int("pad_to", pad_to, 1)
        self.seq_len = min(check_int("seq_len", seq_len, 1), self.pad_to or seq_len)
        limit = None if limit is None else check_int("limit", limit, 1)
        how = reading_of({"document_per": "line", **reading})
        data, tokenizer = opened(data, tokenizer)
        super().__init__(tokenizer, batch_size, pad_id, framework, device)
        self.masked = tokenizer.mask_id is not None and bool(tokenizer.template.suffix) if masked is None else masked
        check_flag("masked", self.masked)
        if self.masked and tokenizer.mask_id is None:
            raise OptionError(
                f"masked=True needs a mask token, and {tokenizer.name!r} has none. "
                "Name one with ml.Tokenizer(source, mask=...)."
            )
        if not isinstance(ending, str | None) or (ending and not self.masked):
            raise OptionError(f"ending={ending!r} must be text, and is for masked models only: no other can see it.")

        self.truncated = 0
        """How many passages were cut from the left."""
        self.skipped: list[int] = []
        """The places of passages that were left out: they have no context, or no room for it beside the target."""
        self._rows: list[_Row] = []
        passages = documents(data, tokenizer, how)
        if isinstance(data, Corpus):
            passages = (without_trailing_space(ids, tokenizer) for ids in data)
        split = list(split_passages(islice(passages, limit), tokenizer, target))
        if ending is None and self.masked:
            at_words = sum(tokenizer.decode(labels)[-1:].isalnum() for _, labels in split)
            ending = "." if 2 * at_words > len(split) else ""
        self._closing = [*(tokenizer.encode(ending).tolist() if ending else ()), *tokenizer.template.suffix]
        for number, (context, labels) in enumerate(split):
            self._add(number, context, labels)
        self._report_skipped()
        self.num_rows = len(self._rows)
        self.longest = max(len(row.ids) for row in self._rows)
        """Tokens in the longest row, without padding."""
        self._most_labels = max(len(row.labels) for row in self._rows)
        if self.pad_to is None:
            # Longest first, so that a batch too large for the device fails at once.
            self._rows.sort(key=lambda row: -len(row.ids))

    def as_tuples(self) -> View[tuple[Array, Array, Array]]:
        """`(input_ids, labels, label_indices)` for each batch. No filler rows, since scripts count every row."""
        if self.masked and self._has_padding():
            raise OptionError(
                "tuples have no attention mask, so a masked model would attend to their padding. "
                "Use the loader's own batches, or batch_size=1 without pad_to."
            )
        return View(self, self._tuple)

    def _has_padding(self) -> bool:
        return not all(self._batch(number, fill=False)["attention_mask"].all() for number in range(len(self)))

    def _tuple(self, number: int) -> tuple[Array, Array, Array]:
        batch = self._deliver(self._batch(number, fill=False))
        return batch["input_ids"], batch["labels"], batch["label_indices"]

    def _add(self, passage: int, context: np.ndarray, labels: np.ndarray) -> None:
        template = self.tokenizer.template
        after = [self.tokenizer.mask_id] * len(labels) + self._closing if self.masked else labels[:-1].tolist()
        room = self.seq_len - len(template.prefix) - len(after)
        if not len(context) or not len(labels) or room < 1:
            self.skipped.append(passage)
            return
        self.truncated += len(context) > room
        before = [*template.prefix, *context[-room:].tolist()]
        first_logit = len(before) if self.masked else len(before) - 1
        self._rows.append(_Row(passage, np.array(before + after, np.int32), labels.astype(np.int32), first_logit))

    def _report_skipped(self) -> None:
        need = f"A passage needs some context before its last {self.target}, and room for both in {self.seq_len} tokens"
        if not self._rows:
            found = f"none of its {len(self.skipped):,} passages can be scored" if self.skipped else "it is empty"
            raise InputError(f"nothing to evaluate in this data: {found}. {need}.")
        if self.skipped:
            warn(
                f"left out {len(self.skipped):,} of {len(self.skipped) + len(self._rows):,} passages, "
                f"the first at index {self.skipped[0]}. {need}."
            )

    def _batch(self, number: int, fill: bool = True) -> Batch:
        rows = self._rows[number * self.batch_size : (number + 1) * self.batch_size]
        if fill and self.pad_to:
            # A row that attends to nothing gives NaN, so filler has one token.
            rows += [_Row(-1, rows[0].ids[:1], rows[0].labels[:0], 0)] * (self.batch_size - len(rows))
        slots = len(rows), self._most_labels if self.pad_to else max(len(row.labels) for row in rows)
        labels = padded([row.labels for row in rows], slots, IGNORE)
        indices = padded([row.first_logit + np.arange(len(row.labels)) for row in rows], slots, 0)
        shape = len(rows), self.pad_to or max(len(row.ids) for row in rows)
        return {
            **self._inputs([row.ids for row in rows], shape),
            "labels": labels if self.target == "word" else labels.ravel(),
            "label_indices": indices if self.target == "word" else indices.ravel(),
            "passages": np.array([row.passage for row in rows], np.int64),
        }


def split_passages(
    passages: Iterable[Document], tokenizer: Tokenizer, target: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each passage's context and target, as ids. White space at the end of a text is no part of either.

    The last word is what follows the last space, as in the published LAMBADA figures.
    """
    for batch in in_batches(passage.rstrip() if isinstance(passage, str) else passage for passage in passages):
        wholes = encode(batch, tokenizer)
        if target == "token":
            starts = [max(0, len(ids) - 1) for ids in wholes]
        elif isinstance(batch[0], str):
            contexts = encode([str(text).rpartition(" ")[0] for text in batch], tokenizer)
            starts = [_shared(ids, context) for ids, context in zip(wholes, contexts, strict=True)]
        else:
            starts = [_last_space(ids, tokenizer) for ids in wholes]
        yield from ((ids[:start], ids[start:]) for ids, start in zip(wholes, starts, strict=True))


def without_trailing_space(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    while len(ids) and tokenizer.display(ids[-1:])[0].isspace():
        ids = ids[:-1]
    return ids


def _shared(ids: np.ndarray, context: np.ndarray) -> int:
    """How many ids the two start with. A token that straddles the space goes to the target."""
    length = min(len(ids), len(context))
    different = np.flatnonzero(ids[:length] != context[:length])
    return int(different[0]) if len(different) else length


def _last_space(ids: np.ndarray, tokenizer: Tokenizer) -> int:
    return next((place for place in range(len(ids) - 1, 0, -1) if " " in tokenizer.display(ids[place:][:1])[0]), 0)
