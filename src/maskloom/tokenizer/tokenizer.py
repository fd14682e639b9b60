"""The one tokenizer type that the rest of the package knows."""

import codecs
import copy
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from maskloom.errors import DataError, InputError, OptionError, check_choice
from maskloom.storage import cache
from maskloom.tokenizer.definition import AddedToken
from maskloom.tokenizer.engines.engine import Encoded
from maskloom.tokenizer.identity import Description, Template, digest_of, identify
from maskloom.tokenizer.losses import dropped_share, unknown_share
from maskloom.tokenizer.token_flags import replaceable, token_flags
from maskloom.tokenizer.tokenizer_files import TokenizerFiles, read_tokenizer
from maskloom.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tokenizers

    from maskloom.tokenizer.engines.encoder import Encoder

Ids = Sequence[int] | np.ndarray

SPECIAL_TOKENS = ("text", "keep")
"""What text that spells a special token becomes: the pieces of that text, or that token."""
_WORTH_CACHING = 10_000
"""The token tables are cached from this vocabulary size on. A large vocabulary takes a second to go through."""


class _AddedTokens(msgspec.Struct):
    """The added tokens of a tokenizer.json. Decoding only these skips the vocabulary."""

    added_tokens: list[AddedToken]


class Tokenizer:
    """A tokenizer, the roles of its special tokens, and how it frames a sequence.

    `source` is a hub name, a folder, a tokenizer.json, a vocab.txt, a vocab.json, or a tokenizer of `transformers`,
    `tokenizers` or maskloom, which is left unchanged.
    The other arguments give a role to a token of the vocabulary, by text or by id.
    """

    _case_is_guessed = False
    """Whether it was read from a vocab.txt with no word on `do_lower_case`."""

    def __init__(
        self,
        source: Any,
        *,
        mask: str | int | None = None,
        pad: str | int | None = None,
        cls: str | int | None = None,
        sep: str | int | None = None,
        eos: str | int | None = None,
    ) -> None:
        roles = {"mask": mask, "pad": pad, "cls": cls, "sep": sep, "eos": eos}
        given = {role: token for role, token in roles.items() if token is not None}
        if isinstance(source, Tokenizer) and not given:
            self.__dict__.update(source.__dict__, _encoders=source._encoders.copy())
            return
        if isinstance(source, Tokenizer):
            found = TokenizerFiles(source.name, source.json, [source.config()])
        else:
            found = read_tokenizer(source)
        self._adopt(found.name, *identify(found, given))
        self._case_is_guessed = found.bare and all(config.get("do_lower_case") is None for config in found.configs)

    @classmethod
    def restore(cls, json_path: str | os.PathLike[str], description: Description, json: str = "") -> "Tokenizer":
        """The tokenizer whose `json` was saved and whose `describe()` was kept. The file is read if it is needed."""
        tokenizer = cls.__new__(cls)
        try:
            tokenizer._adopt(os.fspath(json_path), sys.intern(json) or Path(json_path).absolute(), description)
        except (KeyError, TypeError, msgspec.ValidationError) as error:
            raise DataError(f"{json_path}: its description is damaged ({error!r}). Build the corpus again.") from None
        return tokenizer

    def _adopt(self, name: str, json: str | Path, description: Description) -> None:
        self.name = name
        """For display only."""
        self._json = json
        self._description = description
        self._encoders: dict[str, Encoder] = {}
        self.digest: str = description["digest"]
        """The same for the same definition and roles, wherever they came from."""
        self.vocab_size: int = description["vocab_size"]
        self.special_ids: frozenset[int] = frozenset(description["special_ids"])
        roles = description["roles"]
        self.mask_id: int | None = roles["mask"]
        self.pad_id: int | None = roles["pad"]
        self.cls_id: int | None = roles["cls"]
        self.sep_id: int | None = roles["sep"]
        self.eos_id: int | None = roles["eos"]
        self.unk_id: int | None = roles["unk"]
        self.template = msgspec.convert(description["template"], Template)

    def __getstate__(self) -> tuple[str, str | Path, Description]:
        return self.name, self._json, self._description

    def __setstate__(self, state: tuple[str, str | Path, Description]) -> None:
        self._adopt(*state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"

    def require(self, role: str, purpose: str) -> int:
        """The id that has `role` ("mask", "pad"…). `purpose` names what needs it, as in "masking"."""
        id: int | None = self._description["roles"][role]
        if id is None and role == "mask" and self.sentinel_ids:
            raise OptionError(
                f"{purpose} needs a mask token, and the tokenizer {self.name!r} has none. It has T5's sentinels: for "
                "that objective, use ml.SpanCorruption() (objective=span_corruption). To mask for an encoder, name a "
                "token: pass tokenizer=ml.Tokenizer(source, mask=...) to ml.build or ml.open."
            )
        if id is None:
            raise OptionError(
                f"{purpose} needs a {role} token, and the tokenizer {self.name!r} has none. Name one, by text or id: "
                f"pass tokenizer=ml.Tokenizer(source, {role}=...) to ml.build or ml.open."
            )
        return id

    def describe(self) -> Description:
        """Roles, template, size and digest as plain values, for `restore`."""
        return copy.deepcopy(self._description)

    def config(self) -> dict[str, object]:
        """The tokenizer_config.json with which `transformers.AutoTokenizer` loads `json`."""
        roles = {role: id for role, id in self._description["roles"].items() if id is not None}
        types = ["token_type_ids"] if self.template.second_type else []
        inputs = ["input_ids", *types, "attention_mask"]
        added = {token["id"]: token["content"] for token in self._added_tokens}  # which spares reading the vocabulary
        tokens = {f"{role}_token": added.get(id) or self._vocabulary.pieces[id] for role, id in roles.items()}
        return {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs, **tokens}

    @cached_property
    def json(self) -> str:
        """The canonical tokenizer.json: no truncation, no padding, and the same bytes every time."""
        if isinstance(self._json, str):
            return self._json
        try:
            data = self._json.read_bytes()
        except OSError as error:
            raise DataError(f"{self._json}: can't be read ({error.strerror}). Restore it, or build again.") from None
        if digest_of(data, self._description["roles"]) != self.digest:
            raise DataError(f"{self._json}: is not the tokenizer that was saved here. Restore it, or build again.")
        return sys.intern(data.decode())  # thousands of corpora may share a tokenizer

    @property
    def token_flags(self) -> np.ndarray:
        """uint8 [vocab_size]: which tokens are ordinary and which continue a word. See `token_flags.py`."""
        return self._tables[0]

    @property
    def replacement_ids(self) -> np.ndarray:
        """int32, ascending: the ids fit to be random replacements."""
        return self._tables[1]

    @cached_property
    def sentinel_ids(self) -> list[int]:
        """The ids of T5's `<extra_id_0>`, `<extra_id_1>` and so on, if there are any. mT5 puts a space before them."""
        ids = self._vocabulary.ids
        found = (ids.get(f"<extra_id_{number}>", ids.get(f"▁<extra_id_{number}>", -1)) for number in count())
        return list(takewhile(lambda id: id >= 0, found))

    @cached_property
    def spellings(self) -> list[bytes]:
        """The UTF-8 bytes that each id adds to a word, without markers or spaces; none for special tokens."""
        surfaces = self._vocabulary.surfaces
        return [b"" if id in self.special_ids else surface.strip(b" ") for id, surface in enumerate(surfaces)]

    def char_counts(self) -> np.ndarray:
        """int32 [vocab_size]: the characters that each id stands for, spaces included. One for a special token."""
        surfaces, later_bytes = self._vocabulary.surfaces, bytes(range(0x80, 0xC0))
        counts = np.array([len(surface.translate(None, later_bytes)) for surface in surfaces], np.int32)
        for id in np.flatnonzero(counts == 2).tolist() if self._vocabulary.drops_spaces else ():
            if re.match(rb" [!-/:-@\[-`{-~\xe2-\xe9\xef]", surfaces[id]):  # it is split off where no space was
                counts[id] = 1
        counts[list(self.special_ids)] = 1
        return counts

    def encode(self, text: str) -> np.ndarray:
        """The ids of `text`, unframed. Text that spells a special token stays text."""
        return self.encode_documents([text], "none").tokens

    def encode_documents(self, texts: Sequence[str], split: str, *, special_tokens: str = "text") -> Encoded:
        """Each text's ids, and where its sentences, paragraphs or lines start. The ids don't depend on `split`."""
        return self._encoder(special_tokens).encode(texts, split)

    def has_fast_engine(self, *, special_tokens: str = "text") -> bool:
        """Whether a fast engine handles this tokenizer. If not, the `tokenizers` library does all the work."""
        return self._encoder(special_tokens).is_fast

    def word_starts(self, texts: Sequence[str], words: str, *, special_tokens: str = "text") -> np.ndarray:
        """bool, for each token of `encode_documents`: whether it starts a word, as "icu" or "spaces" finds them."""
        return self._encoder(special_tokens).word_starts(texts, words)

    def count_unknown(self, ids: np.ndarray) -> int:
        """How many of `ids` stand for unknown text. GPT-2 names its end of text as the unknown token, and has none."""
        return 0 if self.unk_id in (None, self.eos_id) else int(np.count_nonzero(ids == self.unk_id))

    def losses(
        self, texts: Sequence[str], ids: np.ndarray, *, special_tokens: str = "text"
    ) -> tuple[float, float, str]:
        """The shares of the characters that are unknown and that are dropped, and some of the dropped ones.

        `ids` are those of `texts`. The first share is given as 0 where they show that it is well under half.
        """
        encoder = self._encoder(special_tokens)
        count, unknown = self.count_unknown(ids), 0.0
        # A few unknown tokens can hold much of the text only if the average token is unusually long.
        if self.unk_id is not None and count and (50 * count > len(ids) or sum(map(len, texts)) > 7 * len(ids)):
            unknown = unknown_share(texts, encoder, self.unk_id)
        if not encoder.may_drop:
            return unknown, 0.0, ""
        return unknown, *dropped_share(texts, encoder, self._vocabulary)

    def count_spelled_specials(self, texts: Sequence[str]) -> Counter[str]:
        """How often `texts` spell each special token."""
        counts: Counter[str] = Counter()
        for first, longest, pattern in self._special_patterns:
            # Searching for one character is some ten times faster than any pattern, and most text has none.
            for text in [text for text in texts if first in text]:
                found = pattern.findall(text, text.find(first), text.rfind(first) + longest)
                if found:
                    counts.update(found)
        return counts

    def decode(self, ids: Ids) -> str:
        """The text of `ids`, special tokens included."""
        return str(self._decoder.decode(self._checked(ids), skip_special_tokens=False))

    def pieces(self, ids: Ids) -> list[str]:
        """Each token as the vocabulary spells it."""
        # A build asks only for special tokens, and reading a large vocabulary would take half a second.
        added = self._added_pieces
        return [added.get(id) or self._vocabulary.pieces[id] for id in self._checked(ids)]

    def piece_ids(self, pieces: Iterable[str]) -> list[int]:
        ids = self._vocabulary.ids
        try:
            return [ids[piece] for piece in pieces]
        except KeyError as error:
            raise InputError(
                f"{error.args[0]!r} is not a token of {self.name}. Give the tokenizer that made these tokens."
            ) from None

    def display(self, ids: Ids) -> list[str]:
        """Each token as readable text with its leading space. A character goes to the token that completes it."""
        surfaces, decoder = self._vocabulary.surfaces, codecs.getincrementaldecoder("utf-8")("replace")
        checked = self._checked(ids)
        return [decoder.decode(surfaces[id], place == len(checked)) for place, id in enumerate(checked, 1)]

    def _checked(self, ids: Ids) -> list[int]:
        checked: list[int] = list(ids.tolist() if hasattr(ids, "tolist") else ids)
        if checked and not 0 <= min(checked) <= max(checked) < self.vocab_size:
            stray = min(checked) if min(checked) < 0 else max(checked)
            raise OptionError(
                f"{stray} is not an id of {self.name}, which has ids 0 to {self.vocab_size - 1}. "
                "Use the tokenizer that made these ids, and leave out labels that mark no target."
            )
        return checked

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        _ = self.json  # Reading it checks the digest, which is about to name a file in the cache.

        def make() -> bytes:
            flags = token_flags(self._vocabulary, self.special_ids)
            return flags.tobytes() + replaceable(self._vocabulary, self.special_ids).tobytes()

        key = cache.SOURCE_DIGEST, self.digest, self.vocab_size, sorted(self.special_ids)
        tables = cache.cached("tokens", key, make) if self.vocab_size >= _WORTH_CACHING else make()
        flags, usable = np.frombuffer(tables, np.uint8).reshape(2, -1)
        return flags.copy(), np.flatnonzero(usable).astype(np.int32)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        vocabulary = Vocabulary(msgspec.json.decode(self.json))
        if len(vocabulary.pieces) != self.vocab_size or not all(map(vocabulary.has, self.special_ids)):
            raise DataError(f"{self.name}: its description does not fit its vocabulary. Build the corpus again.")
        return vocabulary

    def _encoder(self, special_tokens: str) -> "Encoder":
        from maskloom.tokenizer.engines.encoder import Encoder

        check_choice("special_tokens", special_tokens, SPECIAL_TOKENS)
        if special_tokens not in self._encoders:
            self._encoders[special_tokens] = Encoder(self.json, self.vocab_size, special_tokens == "keep")
        return self._encoders[special_tokens]

    @cached_property
    def _added_tokens(self) -> list[AddedToken]:
        return msgspec.json.decode(self.json, type=_AddedTokens).added_tokens

    @cached_property
    def _added_pieces(self) -> dict[int, str]:
        return {token["id"]: token["content"] for token in self._added_tokens}

    @cached_property
    def _special_patterns(self) -> list[tuple[str, int, re.Pattern[str]]]:
        """For each character that starts special tokens: it, the length of the longest, and a pattern for them."""
        specials = sorted((token["content"] for token in self._added_tokens if token["special"]), key=len, reverse=True)
        groups = [[token for token in specials if token[0] == first] for first in {token[0] for token in specials}]
        return [(group[0][0], len(group[0]), re.compile("|".join(map(re.escape, group)))) for group in groups]

    @cached_property
    def _decoder(self) -> "tokenizers.Tokenizer":
        import tokenizers

        return tokenizers.Tokenizer.from_str(self.json)


def same_vocabulary(first: Tokenizer, second: Tokenizer, *, may_add: bool = False) -> bool:
    """Whether ids mean the same to both, whatever their roles. With `may_add`, `second` may have more at the end."""
    ids = range(first.vocab_size)
    fits = first.vocab_size <= second.vocab_size if may_add else first.vocab_size == second.vocab_size
    return first == second or (fits and first.pieces(ids) == second.pieces(ids))
