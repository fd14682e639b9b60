"""Copies, loops and overlap with other text, found in a corpus's tokens and stored as its columns.

    tokens ─ runs ─┬─ copies ──▶ scan.cluster, scan.copy, scan.repetition, scan.unknown, scan.tokens_per_char
                   └─ overlap ─▶ scan.overlap.NAME, and a training run's check of its held-out text
"""  # fmt: skip
