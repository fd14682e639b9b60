"""From records of ready ids to documents, without the padding and special tokens that rows would add again."""

from typing import NamedTuple

import numpy as np

from maskloom.inputs.readers.flat_ids import places_of
from maskloom.inputs.reading import KnownIds
from maskloom.inputs.ready_ids import MASKED_OUT
from maskloom.tokenizer import Tokenizer


class Unframed(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    """Of each document. A record with nothing left is one empty document."""
    records: np.ndarray
    """The index of the record that each document comes from."""
    taken_off: dict[str, int]


def known_ids_of(tokenizer: Tokenizer) -> KnownIds:
    """The template's tokens count as separators, since some tools mark a document's start and not its end."""
    end = tokenizer.sep_id if tokenizer.eos_id is None else tokenizer.eos_id
    separators = {end, *tokenizer.template.prefix, *tokenizer.template.suffix}
    padding = {tokenizer.pad_id, MASKED_OUT} - separators
    return KnownIds(
        tokenizer.vocab_size, *(tuple(sorted(id for id in ids if id is not None)) for ids in (separators, padding))
    )


def unframed(tokens: np.ndarray, ends: np.ndarray, known: KnownIds, cuts_records: bool) -> Unframed:
    """Remove the groups of separators and padding at either end of each record, and those that hold `MASKED_OUT`.

    With `cuts_records`, a group inside a record is removed too if it has a separator. A record is cut into documents
    where a group is removed.
    """
    places, starts = places_of(tokens, known.separators + known.padding), np.append(0, ends[:-1])[: len(ends)]
    owners = np.searchsorted(ends, places, "right")
    opens = (np.diff(places, prepend=-2) > 1) | (np.diff(owners, prepend=-1) > 0)
    is_separator, groups = np.isin(tokens[places], known.separators), np.cumsum(opens) - 1
    reasons = (places == starts[owners]) | (places + 1 == ends[owners]) | (is_separator & cuts_records)
    goes = (np.bincount(groups, reasons | (tokens[places].astype(np.int64) == MASKED_OUT)) > 0)[groups]
    places, owners, opens = places[goes], owners[goes], opens[goes]

    # Text lies between these edges: where records start, and where groups do.
    edges, records = np.append(starts, places[opens]), np.append(np.arange(len(ends)), owners[opens])
    order = np.lexsort((edges, records))
    edges, records = edges[order], records[order]
    lengths = np.diff(edges - np.searchsorted(places, edges), append=len(tokens) - len(places))
    has_text = np.bincount(records, lengths, len(ends)) > 0
    kept = (lengths > 0) | (~has_text[records] & (np.diff(records, prepend=-1) > 0))
    separators = int(is_separator[goes].sum())
    taken_off = {"special tokens": separators, "padding tokens": len(places) - separators}
    return Unframed(np.delete(tokens, places), lengths[kept], records[kept], taken_off)
