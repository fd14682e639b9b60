"""Text to token ids, and what masking and framing need to know about those ids."""

from maskloom.tokenizer.identity import Template as Template
from maskloom.tokenizer.tokenizer import Tokenizer as Tokenizer
