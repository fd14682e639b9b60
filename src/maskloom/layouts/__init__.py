"""Examples → the named arrays that a training program expects."""

from maskloom.batch import Batch
from maskloom.errors import check_choice
from maskloom.layouts.heads import packed_pair_logits, packed_pretraining_loss
from maskloom.layouts.huggingface import HuggingFace
from maskloom.layouts.layout import Layout
from maskloom.layouts.packed import Segments, Varlen
from maskloom.layouts.slots import Bert, Static
from maskloom.layouts.triple import Triple

__all__ = [
    "Batch",
    "Bert",
    "HuggingFace",
    "Layout",
    "Segments",
    "Static",
    "Triple",
    "Varlen",
    "packed_pair_logits",
    "packed_pretraining_loss",
]

BY_NAME: dict[str, type[Layout]] = {
    "hf": HuggingFace,
    "segments": Segments,
    "varlen": Varlen,
    "bert": Bert,
    "static": Static,
    "triple": Triple,
}


def as_layout(layout: str | Layout) -> Layout:
    if isinstance(layout, Layout):
        return layout
    check_choice("layout", layout, BY_NAME)
    return BY_NAME[layout]()
