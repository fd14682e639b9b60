"""From whatever was given to one canonical tokenizer.json and a description of it."""

import json
import re
from dataclasses import asdict
from typing import Any

import msgspec
import tokenizers

from maskloom.errors import InputError
from maskloom.tokenizer.roles import ROLES, declared_id, digest_of, given_id
from maskloom.tokenizer.sources import Source
from maskloom.tokenizer.template import bert_post_processor, probe_template
from maskloom.tokenizer.vocabulary import Vocabulary, added_token

_MARKER = re.compile(r"\[\S+\]|<\S+>")


def identify(source: Source, given: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The canonical JSON, and what `Tokenizer.describe` returns. `given` maps roles to the user's choices."""
    definition = _canonical(source)
    vocabulary = Vocabulary(definition)
    if not vocabulary.ids:
        raise InputError(f"tokenizer {source.name!r} has an empty vocabulary. Train it first.")
    roles = {
        role: given_id(role, given[role], vocabulary, source.name)
        if role in given
        else declared_id(role, source.configs, vocabulary)
        for role in ROLES
    }
    template = probe_template(definition["post_processor"], source.name)
    cls, sep = roles["cls"], roles["sep"]
    if not template.ids and cls is not None and sep is not None and (source.bare or given.keys() & {"cls", "sep"}):
        definition["post_processor"] = bert_post_processor((vocabulary.pieces[cls], cls), (vocabulary.pieces[sep], sep))
        template = probe_template(definition["post_processor"], source.name)
    if strays := [id for id in template.ids if not vocabulary.has(id)]:
        raise InputError(f"{source.name}: its post-processor adds id {strays[0]}, which is no token. Correct that id.")
    if len(template.prefix) == len(template.suffix) == 1:
        roles["cls"] = template.prefix[0] if cls is None else cls
        roles["sep"] = template.suffix[0] if sep is None else sep

    # Padding is told by place, never by id, so any token can serve and still be ordinary in text.
    markers = {id for id in roles.values() if id is not None and _MARKER.fullmatch(vocabulary.pieces[id])}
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


def _canonical(source: Source) -> dict[str, Any]:
    try:
        loaded = tokenizers.Tokenizer.from_str(source.json)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        newer = re.search(r'"version":\s*"2', source.json[:100])
        reason = "it is in the format of tokenizers 1.0" if newer else error
        raise InputError(
            f"{source.name}: not a tokenizer.json that tokenizers {tokenizers.__version__} can load ({reason}). "
            "Give the file of that name that transformers' save_pretrained writes."
        ) from None
    # A vocab.txt's definition is canonical already, and saving one with a repeated line prints a complaint.
    definition: dict[str, Any] = msgspec.json.decode(source.json if source.bare else loaded.to_str())
    definition["truncation"] = definition["padding"] = None
    if "dropout" in definition["model"]:
        definition["model"]["dropout"] = None
    return definition
