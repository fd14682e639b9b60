"""A tokenizer's identity: one canonical tokenizer.json, its special tokens' roles, and its template."""

import hashlib
import json
import numbers
import re
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import msgspec

from maskloom.errors import InputError, OptionError
from maskloom.tokenizer.definition import Definition, Step, added_token, framing
from maskloom.tokenizer.tokenizer_files import TokenizerFiles
from maskloom.tokenizer.vocabulary import MARKER, Vocabulary


class Description(TypedDict):
    """What is known of a tokenizer without reading its tokenizer.json. Corpora and exports store it."""

    digest: str
    vocab_size: int
    roles: dict[str, int | None]
    template: dict[str, Any]
    """The fields of `Template`."""
    special_ids: list[int]


def identify(files: TokenizerFiles, given: dict[str, str | int]) -> tuple[str, Description]:
    """The canonical JSON, and what `Tokenizer.describe` returns. `given` maps roles to the user's choices."""
    definition = _canonical(files)
    vocabulary = Vocabulary(definition)
    if not vocabulary.ids:
        raise InputError(f"tokenizer {files.name!r} has an empty vocabulary. Train it first.")
    roles = {
        role: given_id(role, given[role], vocabulary, files.name)
        if role in given
        else declared_id(role, files.configs, vocabulary)
        for role in ROLES
    }
    template = probe_template(definition["post_processor"], files.name)
    cls, sep = roles["cls"], roles["sep"]
    if not template.ids and cls is not None and sep is not None and (files.bare or given.keys() & {"cls", "sep"}):
        definition["post_processor"] = framing([(vocabulary.pieces[id], id) for id in (cls, sep)], second_type=1)
        template = probe_template(definition["post_processor"], files.name)
    strays = [id for id in template.ids if not vocabulary.has(id)]
    if strays:
        raise InputError(f"{files.name}: its post-processor adds id {strays[0]}, which is no token. Correct that id.")
    if len(template.prefix) == len(template.suffix) == 1:
        roles["cls"] = template.prefix[0] if cls is None else cls
        roles["sep"] = template.suffix[0] if sep is None else sep

    # Padding is recognised by position, never by id, so any token can be the pad and still be ordinary in text.
    markers = {id for id in roles.values() if id is not None and MARKER.fullmatch(vocabulary.pieces[id])}
    in_roles = {id for role, id in roles.items() if id is not None and role != "pad"}
    special_ids = vocabulary.marked_special | template.ids | in_roles | markers
    definition["added_tokens"] += [added_token(vocabulary.pieces[id], id) for id in markers - vocabulary.added]
    definition["added_tokens"].sort(key=lambda token: token["id"])
    for token in definition["added_tokens"]:
        token["special"] = token["id"] in special_ids
    text = msgspec.json.encode(definition)
    return text.decode(), {
        "digest": digest_of(text, roles),
        "vocab_size": len(vocabulary.pieces),
        "roles": roles,
        "template": json.loads(json.dumps(asdict(template))),
        "special_ids": sorted(special_ids),
    }


def _canonical(files: TokenizerFiles) -> Definition:
    import tokenizers

    try:
        loaded = tokenizers.Tokenizer.from_str(files.json)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        newer = re.search(r'"version":\s*"2', files.json[:100])
        reason = "it is in the format of tokenizers 1.0" if newer else error
        raise InputError(
            f"{files.name}: not a tokenizer.json that tokenizers {tokenizers.__version__} can load ({reason}). "
            "Give the file of that name that transformers' save_pretrained writes."
        ) from None
    # A vocab.txt's definition is canonical already, and saving one with a repeated line prints a complaint.
    definition: Definition = msgspec.json.decode(files.json if files.bare else loaded.to_str())
    definition["truncation"] = definition["padding"] = None
    if "dropout" in definition["model"]:
        definition["model"]["dropout"] = None
    return definition


CONVENTIONAL = {
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("[UNK]", "<unk>"),
}
ROLES = tuple(CONVENTIONAL)


def digest_of(definition: bytes, roles: dict[str, int | None]) -> str:
    """A tokenizer's identity: its canonical tokenizer.json and its roles."""
    digest = hashlib.sha256(definition)
    digest.update(json.dumps({role: roles[role] for role in ROLES}).encode())
    return digest.hexdigest()


def given_id(role: str, value: object, vocabulary: Vocabulary, name: str) -> int:
    """The id of the token that a user named for `role`."""
    if isinstance(value, str):
        if value in vocabulary.ids:
            return vocabulary.ids[value]
        raise OptionError(
            f"{role}={value!r} is not a token of {name}. Name one that is, or add it first: call add_special_tokens on "
            "the transformers tokenizer, pass that object, and resize the model's embeddings."
        )
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and vocabulary.has(int(value)):
        return int(value)
    raise OptionError(f"{role}={value!r} must be a token of {name} or its id, from 0 to {len(vocabulary.pieces) - 1}.")


def declared_id(role: str, configs: list[dict[str, Any]], vocabulary: Vocabulary) -> int | None:
    """The id that the files beside the tokenizer give `role`, or else that its tokens' names suggest."""
    for config in configs:
        token = config.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in vocabulary.ids:
            return vocabulary.ids[token]
    if role == "unk" and vocabulary.unk is not None:
        return vocabulary.unk
    for config in configs:
        id = config.get(f"{role}_token_id")
        id = id[0] if isinstance(id, list) and id else id
        # Models' configs often carry defaults that were never fitted to the tokenizer and name an ordinary token.
        if type(id) is int and id in vocabulary.marked_special:
            return id
    ids = [vocabulary.ids[token] for token in CONVENTIONAL[role] if token in vocabulary.ids]
    # A learned vocabulary may hold "</s>" as plain HTML, so a name alone counts only where nothing is marked.
    return next((id for id in ids if id in vocabulary.added or not vocabulary.marked_special), None)


@dataclass(frozen=True)
class Template:
    """A sequence is `prefix A suffix`; a pair is `pair_prefix A pair_middle B pair_suffix`."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pair_prefix: tuple[int, ...] = ()
    pair_middle: tuple[int, ...] = ()
    pair_suffix: tuple[int, ...] = ()
    second_type: int = 0
    """The token type of B."""

    @property
    def ids(self) -> set[int]:
        return {*self.prefix, *self.suffix, *self.pair_prefix, *self.pair_middle, *self.pair_suffix}


def probe_template(post_processor: Step | None, name: str) -> Template:
    """Find the template by running the post-processor on two tokens, whose ids no real vocabulary has."""
    import tokenizers

    first, second = 2**31 - 2, 2**31 - 1
    probe = {
        "post_processor": post_processor,
        "model": {"type": "WordLevel", "vocab": {"a": first, "b": second}, "unk_token": "a"},
    }
    framer = tokenizers.Tokenizer.from_str(json.dumps(probe))
    single, encoding = tuple(framer.encode("a").ids), framer.encode("a", "b")
    pair = tuple(encoding.ids)
    if single.count(first) != 1 or [id for id in pair if id >= first] != [first, second]:
        raise InputError(f"{name}: its post-processor drops, repeats or swaps the text. Remove it from the tokenizer.")
    at, a, b = single.index(first), pair.index(first), pair.index(second)
    return Template(single[:at], single[at + 1 :], pair[:a], pair[a + 1 : b], pair[b + 1 :], encoding.type_ids[b])
