"""Which tokens make row i: chunks, sentences, pairs and packs."""

from maskloom.rows.row_kinds import Chunks, Pairs, Rows, Sentences

__all__ = ["Chunks", "Pairs", "Rows", "Sentences"]
