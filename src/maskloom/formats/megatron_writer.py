"""A Corpus as Megatron's `.bin` and `.idx`."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from maskloom.corpus.blocks import BlockText, bad_token, find_blocks, read_block
from maskloom.corpus.corpus import Corpus
from maskloom.formats.megatron import DTYPES, HEADER, MAGIC

_UINT16, _INT32 = 8, 4


def write_megatron(
    corpus: Corpus, folder: Path, sentences: bool, append_eos: bool, progress: Callable[[int], None]
) -> tuple[str, dict[str, int]]:
    """A sequence for each sentence, or for each document. Returns the index's name, and counts."""
    vocab_size = corpus.tokenizer.vocab_size
    eos = corpus.tokenizer.require("eos", "append_eos") if append_eos else None
    code = _UINT16 if vocab_size <= 1 << 16 else _INT32
    dtype, name = np.dtype(DTYPES[code]), f"corpus_text_{'sentence' if sentences else 'document'}"
    counts = dict.fromkeys(("documents", "sequences", "tokens"), 0)
    with (
        open(folder / f"{name}.bin", "wb") as data,
        open(folder / f"{name}.idx", "wb") as index,
        TemporaryFile(dir=folder) as pointers,
        TemporaryFile(dir=folder) as firsts,
    ):
        index.seek(HEADER.size)
        firsts.write(bytes(8))
        for block in find_blocks(corpus):
            tokens, lengths, ends = _sequences(read_block(corpus, block), sentences, eos)
            if (highest := int(tokens.max(initial=0))) >= vocab_size:
                raise bad_token(corpus.shards[block.shard].name, highest, vocab_size)
            data.write(tokens.astype(dtype).data)
            index.write(lengths.astype("<i4").data)
            pointers.write(((counts["tokens"] + np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").data)
            firsts.write((counts["sequences"] + ends).astype("<i8").data)
            for kind, values in zip(counts, (ends, lengths, tokens), strict=True):
                counts[kind] += len(values)
            progress(counts["documents"])
        for part in (pointers, firsts):
            part.seek(0)
            shutil.copyfileobj(part, index)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, 1, code, counts["sequences"], counts["documents"] + 1))
    return f"{name}.idx", counts


def _sequences(text: BlockText, sentences: bool, eos: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens of a block's documents, the lengths of their sequences, and the sequence at which each one ends."""
    sizes, all_lengths = text.ends - text.firsts, np.diff(text.offsets)
    ends = np.cumsum(sizes)
    kept = np.zeros(len(all_lengths), bool)
    kept[np.arange(sizes.sum()) + np.repeat(text.firsts - (ends - sizes), sizes)] = True
    tokens, lengths = text.tokens[np.repeat(kept, all_lengths)], all_lengths[kept]
    totals = text.offsets[text.ends] - text.offsets[text.firsts]
    if not sentences:
        lengths, ends = totals.copy(), np.arange(1, len(totals) + 1)
    if eos is not None:  # as in Megatron, it joins the last sequence of each document that has any tokens
        tokens = np.insert(tokens, np.cumsum(totals)[totals > 0], eos)
        lengths[ends[totals > 0] - 1] += 1
    return tokens, lengths, ends
