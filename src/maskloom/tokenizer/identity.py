"""From whatever was given to one canonical tokenizer.json and a description of it."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

import msgspec
import tokenizers

from maskloom.errors import InputError
from maskloom.tokenizer.roles import ROLES, declared_id, given_id
from maskloom.tokenizer.sources import Source
from maskloom.tokenizer.template import bert_post_processor, probe_template
from maskloom.tokenizer.vocabulary import Vocabulary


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
    in_roles = {id for role, id in roles.items() if id is not None and role != "pad"}
    special_ids = vocabulary.marked_special | template.ids | in_roles
    for token in definition["added_tokens"]:
        token["special"] = token["id"] in special_ids
    text = msgspec.json.encode(definition).decode()
    digest = hashlib.sha256((text + json.dumps(roles)).encode()).hexdigest()
    return text, {
        "digest": digest,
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
        raise InputError(
            f"{source.name}: not a tokenizer.json that `tokenizers` can load ({error}). "
            "Give the file of that name that save_pretrained writes."
        ) from None
    definition: dict[str, Any] = msgspec.json.decode(loaded.to_str())
    definition["truncation"] = definition["padding"] = None
    if "dropout" in definition["model"]:
        definition["model"]["dropout"] = None
    return definition
