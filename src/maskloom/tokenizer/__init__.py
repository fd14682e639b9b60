"""Text to token ids, and what masking and framing need to know about those ids."""

from maskloom.tokenizer.encoded import Encoded
from maskloom.tokenizer.template import Template
from maskloom.tokenizer.tokenizer import Tokenizer

__all__ = ["Encoded", "Template", "Tokenizer"]
