"""Documents to tokens and sentence offsets."""

from collections.abc import Sequence

import numpy as np

from maskloom.text.sentences import find_starts
from maskloom.tokenizer.encoded import Encoded
from maskloom.tokenizer.reference import load_reference


class Encoder:
    def __init__(self, json: str, vocab_size: int) -> None:
        self.reference = load_reference(json)
        self.dtype = np.uint16 if vocab_size <= 65536 else np.uint32

    def encode(self, texts: Sequence[str], split: str) -> Encoded:
        tokens: list[int] = []
        marks, bounds = [0], [0]
        for text in texts:
            encoding = self.reference.encode(text, add_special_tokens=False)
            ends = np.array([end for _, end in encoding.offsets], np.int64)
            marks += (len(tokens) + np.searchsorted(ends, find_starts(text, split), "right")).tolist()
            tokens += encoding.ids
            bounds.append(len(tokens))
        sentences = np.unique(np.array(marks + bounds, np.int64))
        return Encoded(np.array(tokens, self.dtype), sentences, np.searchsorted(sentences, bounds))
