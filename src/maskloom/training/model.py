"""The model of a run, with its tokenizer: loading it, telling it from others, and saving it."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import transformers
import xxhash
from huggingface_hub.repocard import metadata_load
from transformers import PretrainedConfig, PreTrainedModel

from maskloom.errors import DataError, InputError, OptionError, warn
from maskloom.loader.config import HERE
from maskloom.models import config_changes, loading
from maskloom.models.configs import packing_verdict
from maskloom.models.embeddings import grow_vocabulary
from maskloom.models.kinds import PAIR_HEADS, max_tokens, uncompiled, unwrapped
from maskloom.models.loading import HEADS, find_file, quietly
from maskloom.storage import cache
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary
from maskloom.training import model_files

_NEW, _PLACES = "new", "model-places"
_NAME_IT = "Give the model as an argument."
_STARTS: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()
"""The starting weights of each run that trained an object in place, so that it can be given to that run again."""
_NOT_COMPARED = ("transformers_version", "architectures", "dtype", "use_cache")


class ModelSource:
    """The constructor reads only a config and a tokenizer, so mistakes are found before weights are fetched."""

    module: PreTrainedModel

    def __init__(self, model: object, tokenizer: object, from_scratch: bool, trust_remote_code: bool) -> None:
        self.is_new, self._trusted = from_scratch, trust_remote_code
        self._given: PreTrainedModel | None = None
        self.changes: config_changes.Settings = {}
        """The keys of the config that the user set."""
        self._expected = model.get("digest") if isinstance(model, Mapping) and not model.get("name") else None
        if isinstance(model, Mapping):
            model, self.changes = _model_and_keys(model)
        if isinstance(model, str | os.PathLike):
            self.name: str = os.fspath(model) if os.path.lexists(model) else os.path.expanduser(model)
            self.config = loading.load_config(self.name, trust_remote_code)
        elif isinstance(model, PretrainedConfig):
            self.name, self.config, self.is_new = model.name_or_path, copy.deepcopy(model), True
            loading.check_code(self.name or "the config", getattr(model, "auto_map", None), trust_remote_code)
        elif isinstance(model, torch.nn.Module) and isinstance(unwrapped(model), PreTrainedModel):
            self._given = uncompiled(model)
            self.name, self.config = self._given.config.name_or_path, self._given.config
        else:
            raise OptionError(f"the model must be a hub name, a folder, a model or a config, not {model!r:.80}.")
        if self.changes:
            if not self.is_new:
                config_changes.check_weights_fit(self.config, self.changes, trust_remote_code)
            self.config = config_changes.changed(self.config, self.changes)
        self.kind = loading.language_model_kind(self.config, self._given)
        self._tokenizer_source = tokenizer
        self._old_pieces: list[list[int]] = []
        self._own = self._read_tokenizer(self.name, required=False)
        self.tokenizer = self._own if tokenizer is None else self._read_tokenizer(tokenizer, required=True)
        """The one given, or else the model's own. None if neither is known."""
        card: dict[str, object] = {}
        with suppress(Exception):  # a card may be missing, or hold anything
            card = dict(metadata_load(find_file(self.name, "README.md")))
        on_hub = not os.path.isdir(self.name) and find_file(self.name, "config.json")
        base, licence = self.name if on_hub else card.get("base_model"), card.get("license")
        name = base if isinstance(base, str) and base[:1].isalnum() and base.count("/") < 2 else None
        self.public_name = None if name and os.path.isdir(name) else name  # a card may name a local folder as its base
        self.licence = licence if isinstance(licence, str) else None

    def _read_tokenizer(self, source: object, required: bool) -> Tokenizer | None:
        try:
            return Tokenizer(source)
        except InputError:
            name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
            if any(find_file(name, f"{stem}.model") for stem in ("spm", "spiece", "sentencepiece.bpe", "tokenizer")):
                with loading.explained(name, 'A SentencePiece file needs the extra: pip install ".[hf]"'):
                    converted = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=self._trusted)
                return Tokenizer(converted)
            if required or any(find_file(name, file) for file in ("tokenizer.json", "vocab.txt", "vocab.json")):
                raise
        return None

    @property
    def is_untrained(self) -> bool:
        """Whether the weights are random, as those of an object that was just made are too. Call `load` first."""
        return self.is_new or (self._given is not None and not self._is_adapter and self._identity["weights"] == _NEW)

    def adopt_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Choose the run's tokenizer. The data's is refused if its ids or special tokens differ from the model's."""
        chosen = self.tokenizer or tokenizer
        if chosen is None:
            raise OptionError("these records store no tokenizer, and the model has none. Name theirs with --tokenizer.")
        own = self._own
        extends_own = own is not None and same_vocabulary(own, chosen, may_add=True)
        for expected in (chosen, None if self.is_new else own):
            if tokenizer is None or expected is None:
                continue
            same_ids = same_vocabulary(tokenizer, expected, may_add=True) or (expected is not chosen and extends_own)
            if not same_ids or tokenizer.template != expected.template:
                raise OptionError(
                    f"the data's tokenizer ({tokenizer.name}) is not the model's ({expected.name}). Give the text "
                    "itself, or build the corpus with the model's tokenizer. To train a new model with the corpus's "
                    "tokenizer, add --from-scratch and name the corpus as --tokenizer."
                )
        self.tokenizer = chosen
        if self._tokenizer_source is None or isinstance(self._tokenizer_source, Tokenizer):
            self._tokenizer_source = self.name if extends_own else None
        if self.is_new:
            self.config = copy.deepcopy(self.config)
            self.config.name_or_path = ""  # or else a loader would expect that model's tokenizer
        text = self.config.get_text_config()
        if self.is_new and (own is None or not same_vocabulary(chosen, own)):
            if not 0 <= text.vocab_size - chosen.vocab_size < 256:  # a size may be rounded up on purpose
                text.vocab_size = chosen.vocab_size
            eos = chosen.sep_id if chosen.eos_id is None else chosen.eos_id
            roles = {"pad": chosen.pad_id, "bos": chosen.cls_id, "cls": chosen.cls_id, "sep": chosen.sep_id, "eos": eos}
            for role, id in roles.items():
                if hasattr(text, f"{role}_token_id"):
                    setattr(text, f"{role}_token_id", id)
        if self.is_new and self.kind == "encoder-decoder":  # as in T5; a config made in Python has no start token
            self.config.decoder_start_token_id = chosen.pad_id
        for key, value in self.changes.items():
            if key.endswith(("vocab_size", "_token_id")) and getattr(text, key, value) != value:
                raise OptionError(f"model.{key} follows from the tokenizer, and is {getattr(text, key)}. Leave it out.")
        if chosen.pad_id is not None and self.changes.get("pad_token_id", chosen.pad_id) != chosen.pad_id:
            raise OptionError(f"model.pad_token_id follows from the tokenizer, and is {chosen.pad_id}. Leave it out.")
        if chosen.vocab_size > text.vocab_size:
            raise OptionError(
                f"the tokenizer has {chosen.vocab_size:,} tokens, and the model only {text.vocab_size:,}. Use the "
                "model's own tokenizer, or resize its embeddings first."
            )

    def add_words(self, larger: Tokenizer, old_pieces: list[list[int]]) -> None:
        """Call this before `load`, which gives the model their rows."""
        if hasattr(self._given, "peft_config") or (not self.is_new and find_file(self.name, "adapter_config.json")):
            raise OptionError("an adapter's base is frozen, so it can't learn add_words. Merge the adapter first.")
        self.tokenizer, self._old_pieces = larger, old_pieces

    def load(self, with_pairs: bool, seed: int) -> PreTrainedModel:
        """Load or create the model in float32, which is how mixed precision keeps its weights."""
        assert self.tokenizer is not None
        has_pair_head = self.config.model_type in PAIR_HEADS and not hasattr(self.config, "auto_map")
        head = "AutoModelForPreTraining" if with_pairs and has_pair_head else HEADS[self.kind]
        torch.manual_seed(seed % 2**63)
        self._first_config = self.config.to_json_string(use_diff=False)
        if self.is_new:
            module = self._create(head)
        elif self._given is not None:
            module = self._given
        else:
            config = self.config if self.changes else None
            module, missing = loading.load_model(self.name, head, "float32", self._trusted, config)
            if hasattr(module, "peft_config"):
                module.set_adapter(module.active_adapters())  # which is loaded frozen
            if missing:
                message = f"{self.name}: has no weights for this head ({missing[0]}), so it starts at random."
                warn(message)
        self.module, self._is_adapter = module, hasattr(module, "peft_config")
        if not self._is_adapter:  # an adapter's base is frozen, and may be too large for float32
            module.float().config.dtype = torch.float32
        if self._old_pieces:
            grow_vocabulary(module, self.tokenizer.vocab_size - len(self._old_pieces), self._old_pieces)
        self._identity = {"weights": _digest(module, self._own), **_flattened(module.config)}
        if self._expected not in (None, self._identity["weights"]):
            raise OptionError(f"{self.name}: no longer has the weights that the recipe's run began with. {_NAME_IT}")
        self._was_trained = module in _STARTS
        _STARTS.setdefault(module, set()).add(self._identity["weights"])
        pretrained = any(map(_was_loaded, module.parameters()))
        original = self._tokenizer_source
        with loading.explained(self.name):
            self._unused = model_files.unused_weights(self.name, unwrapped(module)) if pretrained else {}
            self._files = model_files.companion_files(self.name if pretrained else "", module.config)
            if isinstance(original, str | os.PathLike):
                with suppress(Exception):  # maskloom reads some files that AutoTokenizer can't
                    original = transformers.AutoTokenizer.from_pretrained(original, trust_remote_code=self._trusted)
        with quietly():
            self._files |= model_files.tokenizer_files(self.tokenizer, original, module, bool(self.changes))
        return module

    def _create(self, head: str) -> PreTrainedModel:
        pad, positions = (getattr(self.config, key, None) for key in ("pad_token_id", "max_position_embeddings"))
        past_positions = OptionError(
            f"a {self.config.model_type} model numbers its positions from after the pad id, which is {pad}, and has "
            f"only {positions}. Add the pad id to max_position_embeddings, or use a tokenizer with a low one."
        )
        try:
            if self._given is not None:
                module = type(unwrapped(self._given))(self.config)
            else:
                module = getattr(transformers, head).from_config(
                    self.config, dtype=torch.float32, trust_remote_code=self._trusted
                )
        except (AssertionError, ValueError) as error:
            if "Padding_idx" in str(error):
                raise past_positions from error
            raise OptionError(f"no model can be made from this config ({error}). Change the config.") from error
        if max_tokens(module) in (0, 1, 2):
            raise past_positions
        return module

    def load_shapes(self) -> None:
        """In place of `load`, for a run that is only planned."""
        assert self.tokenizer is not None
        text = self.config.get_text_config()
        text.vocab_size = max(text.vocab_size, self.tokenizer.vocab_size)
        self.module = config_changes.without_weights(self.config, self._trusted)
        if packing_verdict(self.config, 1, by_type=True).status == "unknown":  # only running it tells if it can pack
            with quietly():
                self.module = self._create(HEADS[self.kind])

    def in_a_recipe(self, folder: Path) -> dict[str, object]:
        """The `model` that gives this one again. A new one's config is written to the folder, beside that recipe."""
        if self.is_new and self._given is None and not getattr(self.config, "auto_map", None):
            settings = json.loads(self._first_config, object_hook=model_files.without_paths)
            (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
            return {"name": f"{HERE}{folder.name}", **self.changes}
        if self._given is None and self.name == self.public_name:
            return {"name": self.name, **self.changes}
        digest = self._identity["weights"]
        if self._given is None and digest != _NEW:
            cache.store(_PLACES, digest, os.fsencode(os.path.abspath(self.name)))
        return {"digest": digest, **self.changes}

    def identity(self) -> dict[str, str]:
        """A digest of the starting weights, and each key of the config as it was at the start."""
        return dict(self._identity)

    def differences(self, saved: Mapping[str, str]) -> list[str]:
        """How this model differs from the one whose `identity` was saved."""
        now, found = self._identity, []
        defaults: Mapping[str, str] = {}
        with suppress(Exception):  # some configs have required arguments
            defaults = _flattened(type(self.config)())
        upgraded = saved.get("transformers_version") != now.get("transformers_version")
        for key in sorted({*saved, *now} - {"weights", *_NOT_COMPARED}):
            # A version of transformers may add or drop a key. A run that makes a decoder an encoder sets is_causal.
            one_sided = key not in saved or key not in now
            if (one_sided and (upgraded or key in defaults)) or (key == "is_causal" and self._was_trained):
                continue
            if saved.get(key) != now.get(key):
                found.append(f"the config's {key} was {saved.get(key, 'not set')} and is now {now.get(key, 'not set')}")
        if saved.get("weights") not in _STARTS[self.module]:
            found.append(f"the starting weights were {saved.get('weights')} and are now {now['weights']}")
        return found

    def save(self, folder: Path, seq_len: int) -> None:
        """Write the module as it is now, with all that came with it."""
        with quietly():
            if self._is_adapter:
                model_files.save_adapter(self.module, folder, self._unused)
            else:
                self.module.save_pretrained(folder, state_dict={**self._unused, **self.module.state_dict()})
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        model_files.tidy_settings(folder, seq_len)

    def load_weights(self, folder: Path) -> None:
        """Put a saved model's weights into the module, in place."""
        with loading.explained(folder, "Delete it, and run again."):
            stored = model_files.read_weights(folder)
            if self._is_adapter:
                return model_files.load_adapter(self.module, folder, stored)
            wanted = dict(self.module.named_parameters())
            if not wanted.keys() <= stored.keys():  # transformers stores some weights under other names, or split
                saved, report = type(self.module).from_pretrained(folder, output_loading_info=True)
                stored = saved.state_dict()
                stored = {key: stored[key] for key in stored.keys() - report["missing_keys"]}
            missing = self.module.load_state_dict(stored, strict=False).missing_keys
            if lost := [key for key in missing if key in wanted and wanted[key].requires_grad]:
                raise DataError(f"it has no weights for {lost[0]}")

    def check_saved(self, folder: Path) -> None:
        """Load the folder as a user would. It must give the module's ids and logits."""
        assert self.tokenizer is not None
        remedy = "The trained weights are in that folder. Give a model that its class's from_pretrained can restore."
        base = unwrapped(self.module)
        with loading.explained(folder, remedy), torch.no_grad():
            same_ids = model_files.gives_same_ids(folder, self.tokenizer)
            loader = type(base) if self._given is not None else getattr(transformers, HEADS[self.kind])
            saved = loader.from_pretrained(folder, trust_remote_code=self._trusted)
            ids = torch.arange(5, 5 + min(16, max_tokens(base) or 16))[None] % self.tokenizer.vocab_size
            found, expected = (self._logits(model, ids) for model in (saved, base))
        # The logits may differ by a device's rounding, which would hide a small change. So compare weights too.
        trained = base.state_dict()
        same_weights = self._is_adapter or all(
            values.equal(trained[name].cpu()) for name, values in saved.named_parameters() if name in trained
        )
        if not (same_ids and same_weights and (found - expected).norm() <= 0.01 * expected.norm()):
            what = "logits" if same_ids else "ids"
            raise DataError(f"{folder}: once loaded, it gives other {what} than in training. {remedy}")

    def _logits(self, model: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
        names = ("input_ids", "decoder_input_ids") if self.kind == "encoder-decoder" else ("input_ids",)
        training = model.training
        logits = model.eval()(**dict.fromkeys(names, ids.to(model.device)))[0]
        model.train(training)
        return logits.float().cpu().clamp(-1e4, 1e4)


def _model_and_keys(given: Mapping[str, object]) -> tuple[object, config_changes.Settings]:
    keys = {key: value for key, value in given.items() if key not in ("name", "type", "digest")}
    name, kind = given.get("name"), given.get("type")
    if name is None and given.get("digest") is not None:
        name = os.fsdecode(cache.load(_PLACES, str(given["digest"])) or b"")
        if not os.path.isdir(name):
            raise OptionError(
                f"this machine does not know where the model is that the recipe's run began with. {_NAME_IT}"
            )
    if (name is None) == (kind is None):
        raise OptionError("`model` takes either a `name`, which is a hub name or a folder, or a `type` such as bert.")
    if keys and isinstance(name, torch.nn.Module):
        raise OptionError(f"model.{min(keys)} can't change a model that is already made. Give its name or its config.")
    return config_changes.config_of_type(kind) if name is None else name, keys


def _was_loaded(weights: torch.Tensor) -> bool:
    """from_pretrained marks the weights that it found in a file."""
    return getattr(weights, "_is_hf_initialized", False)


def _digest(module: PreTrainedModel, own: Tokenizer | None) -> str:
    """Of the weights that a rerun of the program would repeat, so not those that were just drawn at random."""
    weights = [values for _, values in sorted(module.named_parameters())]
    loaded, others = list(filter(_was_loaded, weights)), [values for values in weights if not _was_loaded(values)]
    # Norms, biases and half of an adapter start as constants, which any training ends.
    constants = sum(bool(values.min() == values.max()) for values in others if values.numel() > 1)
    untrained = constants > sum(values.ndim == 1 for values in others) / 4
    if not untrained and (not loaded or hasattr(module, "peft_config")):
        loaded = weights
    digest, vocab_size = xxhash.xxh3_64(), module.config.get_text_config().vocab_size
    old_tokens = own.vocab_size if own else vocab_size // 2  # resizing draws the rows of added tokens
    for values in loaded:
        rows = values[:old_tokens] if values.shape[:1] == (vocab_size,) else values
        digest.update(rows.detach().float().cpu().contiguous().numpy())
    return digest.hexdigest() if loaded else _NEW


def _flattened(config: PretrainedConfig) -> dict[str, str]:
    def entries(settings: dict[str, object], prefix: str) -> dict[str, str]:
        found: dict[str, str] = {}
        for key, value in settings.items():
            found |= entries(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: repr(value)}
        return found

    return entries(json.loads(config.to_json_string(use_diff=False), object_hook=model_files.without_paths), "")
