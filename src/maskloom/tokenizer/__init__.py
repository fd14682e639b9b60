"""Text to token ids, and what masking and framing need to know about those ids."""

from maskloom.tokenizer.engines.engine import Encoded
from maskloom.tokenizer.identity import Template
from maskloom.tokenizer.tokenizer import Tokenizer

__all__ = ["Encoded", "Template", "Tokenizer"]
