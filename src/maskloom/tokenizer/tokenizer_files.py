"""Finding a tokenizer's definition: on the hub, in a folder, in a file or in a live object."""

import codecs
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from maskloom.errors import InputError, OptionError
from maskloom.tokenizer.merges_file import bpe_definition
from maskloom.tokenizer.vocab_file import ANOTHER_TOKENIZER, ASK_TRANSFORMERS, Beside, has_twin, vocab_definition

Find = Callable[[str], Path | None]

CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
_ACCEPTED = (
    "a hub name, a folder, a tokenizer.json, a vocab.txt, a vocab.json with its merges.txt, or a tokenizer object"
)


class TokenizerFiles(NamedTuple):
    name: str
    json: str
    configs: list[dict[str, Any]]
    """The config files that came with it and may name special tokens, the most trusted first."""
    bare: bool = False
    """Whether it came from a plain vocab.txt, which does not say what special tokens go around a sequence."""


def read_tokenizer(source: Any) -> TokenizerFiles:
    if not isinstance(source, str | os.PathLike):
        return _read_live(source)
    name = os.fsdecode(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _read_folder(name, _finder(path))
    if name and os.path.exists(path):
        return _read_file(name, path, _finder(path.parent))
    is_hub_name = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    if not is_hub_name or name.endswith((".json", ".txt", ".model")):
        raise InputError(f"tokenizer {name!r}: no such file or folder. Give {_ACCEPTED}.")
    from maskloom.tokenizer.hub import HubRepository

    return _read_folder(name, HubRepository(name).find)


def _finder(folder: Path) -> Find:
    return lambda file: folder / file if (folder / file).is_file() else None


def _read_folder(name: str, find: Find) -> TokenizerFiles:
    path = find("tokenizer.json") or find("vocab.txt") or find("vocab.json")
    if path is None:
        raise InputError(
            f"tokenizer {name!r}: found neither tokenizer.json nor vocab.txt there, nor vocab.json. Check the name. "
            f"{ASK_TRANSFORMERS}"
        )
    return _read_file(name, path, find)


def _read_config(find: Find, file: str) -> dict[str, Any]:
    path = find(file)
    try:
        config = json.loads(_read_text(path)) if path else {}
    except (ValueError, RecursionError) as error:
        # Any program may keep a config.json in a folder.
        if file == "config.json":
            return {}
        raise InputError(f"{path}: not valid JSON ({error}). It describes the tokenizer: fix or remove it.") from None
    return config if isinstance(config, dict) else {}


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Check the path and its permissions.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. A tokenizer is {_ACCEPTED}.") from None


def _read_file(name: str, path: Path, find: Find) -> TokenizerFiles:
    if path.name.endswith("merges.txt"):
        path = _partner(path, "merges.txt", "vocab.json", find)
    text = _read_text(path)
    configs = [_read_config(find, file) for file in CONFIGS]
    is_bpe = path.name.endswith("vocab.json") and not re.search(r'"model"\s*:\s*\{', text)
    if not is_bpe and (path.suffix.lower() == ".json" or re.match(r'\s*\{\s*"\w+"\s*:', text)):
        return TokenizerFiles(name, text, configs)
    beside = Beside(configs, _read_config(find, "added_tokens.json"))
    if is_bpe:
        merges = _partner(path, "vocab.json", "merges.txt", find)
        return TokenizerFiles(name, json.dumps(bpe_definition(path, text, merges, _read_text(merges), beside)), configs)
    return TokenizerFiles(name, json.dumps(vocab_definition(name, path, text, beside)), configs, bare=True)


def _partner(path: Path, ending: str, other_ending: str, find: Find) -> Path:
    """The two files of a BPE tokenizer may share a prefix, as gpt2-vocab.json and gpt2-merges.txt do."""
    other = path.name.removesuffix(ending) + other_ending
    if found := find(other):
        return found
    raise InputError(f"{path}: is half of a BPE tokenizer. Put its {other} beside it, or give a tokenizer.json.")


def _read_live(source: Any) -> TokenizerFiles:
    name = getattr(source, "name_or_path", "") or type(source).__name__
    if getattr(source, "is_fast", None) is False:
        return _read_python_only(name, source)
    backend = getattr(source, "backend_tokenizer", source)
    if not callable(getattr(backend, "to_str", None)):
        raise OptionError(f"tokenizer: can't use an object of type {type(source).__name__}. Give {_ACCEPTED}.")
    try:
        text = backend.to_str()
    except Exception as error:
        raise InputError(f"tokenizer {name!r} can't be saved ({error}). Remove its parts written in Python.") from None
    return TokenizerFiles(name, text, [dict(getattr(source, "special_tokens_map", {}))])


def _read_python_only(name: str, source: Any) -> TokenizerFiles:
    """Read a tokenizer that has no fast backend. Only transformers' own classes: others may do anything to the text."""
    kind = type(source)
    if not (kind.__module__.startswith("transformers.") and has_twin(kind.__name__)):
        raise InputError(
            f"tokenizer {name!r}: a {kind.__name__} exists only as Python code, which maskloom can't run. "
            f"{ANOTHER_TOKENIZER}"
        )
    if getattr(source, "do_basic_tokenize", True) is False:
        raise InputError(f"tokenizer {name!r}: do_basic_tokenize=False exists only as Python code. {ANOTHER_TOKENIZER}")
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        return _read_folder(name, _finder(Path(folder)))
