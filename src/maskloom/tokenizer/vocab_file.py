"""A tokenizer from a vocab.txt, which has a token on each line: BERT's WordPiece, or ESM's plain vocabulary."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from maskloom.errors import InputError, warn
from maskloom.tokenizer.definition import AddedToken, Definition, added_token, framing
from maskloom.tokenizer.vocabulary import MARKER

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

ANOTHER_TOKENIZER = "Choose another tokenizer, or learn one from your text with `maskloom build --train-tokenizer`."
ASK_TRANSFORMERS = (
    "Load it with transformers.AutoTokenizer, and pass that object if its `is_fast` is true. "
    f"If not, it exists only as Python code, which maskloom can't run. {ANOTHER_TOKENIZER}"
)

_LIKE_BERT = re.compile(r"\w*(Bert|Electra|Encoder|Reader|LayoutLM|Lxmert)Tokenizer(Fast|Legacy)?")
_ESM, _JAPANESE = "EsmTokenizer", "BertJapaneseTokenizer"
_CHINESE_WORD = re.compile("[\u4e00-\u9fff]{2}")


class Beside:
    """What the files beside a vocabulary say: `configs`, the most trusted first, and added_tokens.json."""

    def __init__(self, configs: list[dict[str, Any]], added: dict[str, Any]) -> None:
        self.configs, self._added = configs, added
        self.settings = {key: value for config in configs[::-1] for key, value in config.items() if value is not None}
        self.tokenizer_class = str(self.settings.get("tokenizer_class", ""))

    def token(self, role: str, default: str) -> Any:
        token = self.settings.get(f"{role}_token", default)
        return token.get("content") if isinstance(token, dict) else token

    def added_tokens(self, path: Path) -> dict[int, AddedToken]:
        listed = self.settings.get("added_tokens_decoder", {})
        try:
            added = {int(id): added_token(token, int(id), special=False) for token, id in self._added.items()}
            return added | {
                int(id): added_token(token["content"], int(id), token.get("special", False))
                for id, token in listed.items()
            }
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{path}: the added tokens listed beside it are malformed. Save the tokenizer again."
            ) from None


def has_twin(tokenizer_class: str) -> bool:
    """Whether the vocab.txt that this class of transformers saves can be read here."""
    return tokenizer_class in (_ESM, _JAPANESE) or bool(_LIKE_BERT.fullmatch(tokenizer_class))


def vocab_definition(name: str, path: Path, text: str, beside: Beside) -> Definition:
    """The tokenizer.json of a file with a token on each line."""
    # Not `splitlines`: U+2028 and U+0085 are tokens in some vocabularies.
    lines = text.split("\n" if "\n" in text else "\r")
    pieces = [line.rstrip("\r\t ") for line in lines]
    # Of a repeated line the last counts, as in Google's code.
    ids = {piece: id for id, piece in enumerate(pieces) if piece}
    vocab = {piece: ids[piece] for piece in sorted(ids, key=ids.__getitem__)}
    kind = beside.tokenizer_class or _likely_class(vocab, beside.settings)
    if not has_twin(kind) or beside.settings.get("do_basic_tokenize") is False:
        raise InputError(f"tokenizer {name!r}: its {kind} splits words otherwise than BERT does. {ASK_TRANSFORMERS}")
    names = (beside.token("unk", "[UNK]"), "[UNK]", "<unk>")
    unk = next((piece for piece in names if isinstance(piece, str) and piece in vocab), None)
    if unk is None:
        raise InputError(
            f"{path}: no line reads [UNK], so this is not a WordPiece vocabulary, which has one token on each line. "
            "Give a vocab.txt or a tokenizer.json."
        )
    define = {_ESM: _like_esm, _JAPANESE: _like_japanese}.get(kind, _like_bert)
    found = define(name, vocab, unk, beside)
    added = beside.added_tokens(path) | {token["id"]: token for token in found["added_tokens"]}
    return found | {"added_tokens": [added[id] for id in sorted(added)]}


def _likely_class(vocab: dict[str, int], settings: dict[str, Any]) -> str:
    letters = all(len(piece) == 1 or MARKER.fullmatch(piece) for piece in vocab)
    if settings.get("model_type") == "esm" or (letters and {"<cls>", "<eos>", "<unk>"} <= vocab.keys()):
        return _ESM
    return _JAPANESE if "word_tokenizer_type" in settings else "BertTokenizer"


def _like_bert(name: str, vocab: dict[str, int], unk: str, beside: Beside) -> Definition:
    settings = beside.settings
    lowercase, strip_accents = settings.get("do_lower_case", not _is_cased(vocab)), settings.get("strip_accents")
    marked = _marked(vocab) if lowercase and strip_accents is None else []
    if marked:
        # In transformers, a config's do_lower_case also strips accents, and the model was trained that way.
        if "do_lower_case" not in settings and _was_made_with_marks(vocab, marked):
            strip_accents = False
        else:
            warn(
                f"tokenizer {name!r}: accents and other marks are stripped from text, so {len(marked):,} of its "
                f'tokens, such as {marked[0]!r}, never occur. To keep marks, set "strip_accents": false in a '
                "tokenizer_config.json beside the vocab.txt; true there ends this warning."
            )
    if "tokenize_chinese_chars" not in settings:
        words = [piece for piece in vocab if _CHINESE_WORD.search(piece)]
        if len(words) > len(vocab) // 100:
            warn(
                f"tokenizer {name!r}: BERT makes a word of each Chinese character, so {len(words):,} of its tokens, "
                f"such as {words[0]!r}, never occur. If your text has spaces between its words, set "
                '"tokenize_chinese_chars": false in a tokenizer_config.json beside the vocab.txt.'
            )
    split_chinese = settings.get("tokenize_chinese_chars", True)
    return definition(vocab, unk, lowercase=lowercase, strip_accents=strip_accents, split_chinese=split_chinese)


def _is_cased(vocab: dict[str, int]) -> bool:
    """Uncased vocabularies have capitals too, in markers such as [CLS] and <S> and in a few stray symbols.

    Where most tokens have no case, as in Chinese, the capitals are weighed against those that have.
    """
    words = [piece for piece in vocab if not re.fullmatch(r"\[.+\]|<.+>", piece)]
    capitals, small = sum(word != word.lower() for word in words), [word for word in words if word.islower()]
    alphabet = min(sum(len(word) == 1 for word in small), 52)
    return capitals > len(words) // 200 or capitals > max(len(small) // 200, alphabet // 4, 1)


def _marked(vocab: dict[str, int]) -> list[str]:
    """The tokens that stripping accents would change. It also takes Hangul apart, and leaves spacing marks alone."""
    from tokenizers.normalizers import BertNormalizer

    strip = BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False)
    return [piece for piece in vocab if not piece.isascii() and strip.normalize_str(piece) != piece]


def _was_made_with_marks(vocab: dict[str, int], marked: list[str]) -> bool:
    """Whether the vocabulary was trained on text that kept its accents.

    A trainer gives a token to each letter it meets. A few accented words or lone marks may have been added later.
    """
    alone = [piece.removeprefix("##") for piece in marked]
    letters = any(len(piece) == 1 and unicodedata.category(piece)[0] == "L" for piece in alone)
    return letters or len(marked) > len(vocab) // 500


def _like_japanese(name: str, vocab: dict[str, int], unk: str, beside: Beside) -> Definition:
    settings = beside.settings
    if settings.get("subword_tokenizer_type", "wordpiece") != "wordpiece" or not settings.get("do_subword_tokenize", 1):
        raise InputError(f"tokenizer {name!r}: its {_JAPANESE} exists only as Python code. {ANOTHER_TOKENIZER}")
    lowercase = settings.get("do_lower_case", False)
    found = definition(vocab, unk, lowercase=lowercase, strip_accents=None, split_chinese=False)
    if not settings.get("do_word_tokenize", True):
        return found | {"normalizer": None, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    splitter = settings.get("word_tokenizer_type", "basic")
    if splitter != "basic":
        raise InputError(
            f"tokenizer {name!r}: finds words with {splitter}, which maskloom can't run. Put spaces between the words "
            'of your text first, with " ".join(tokenizer.word_tokenizer.tokenize(text)) of the transformers '
            "tokenizer. Then build with AutoTokenizer.from_pretrained(name, do_word_tokenize=False)."
        )
    return found | {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, found["normalizer"]]}}


def _like_esm(name: str, vocab: dict[str, int], unk: str, beside: Beside) -> Definition:
    """The longest token at each place. A run that no token fits is one unknown token."""
    # Models of DNA use this class with an eos_token of null.
    has_end = next((config["eos_token"] for config in beside.configs if "eos_token" in config), True) is not None
    ends = [beside.token("cls", "<cls>")]
    if has_end:
        ends.append(beside.token("eos", "<eos>"))
    if missing := [piece for piece in ends if not isinstance(piece, str) or piece not in vocab]:
        raise InputError(f"tokenizer {name!r}: no line of its vocab.txt reads {missing[0]!r}. Save it again.")
    specials = [piece for piece in vocab if MARKER.fullmatch(piece) or piece in (unk, *ends)]
    plain = sorted(vocab.keys() - specials, key=lambda piece: (-len(piece), piece))
    pattern = {"Regex": "|".join(map(re.escape, plain))}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [added_token(piece, vocab[piece]) for piece in specials],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, split]},
        "post_processor": framing([(piece, vocab[piece]) for piece in ends], second_type=0),
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": unk},
    }


def definition(
    vocab: dict[str, int], unk: str, *, lowercase: bool, strip_accents: bool | None, split_chinese: bool = True
) -> Definition:
    specials = sorted({*SPECIALS, unk} & vocab.keys(), key=vocab.__getitem__)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(token, vocab[token]) for token in specials],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": split_chinese,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": None,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unk,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }
