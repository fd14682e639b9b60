"""Tries packing on every model type in transformers' masked-LM and causal-LM registries.

`python -m tests.models.proof` writes the result to src/maskloom/models/model_types.py. Given names of types, it
only prints what it finds for them.
"""

import copy
import dataclasses
import re
import sys
import textwrap
import warnings
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import maskloom as ml
from maskloom.models import configs, model_types, packing_trial

SEQ_LEN, WINDOW, LAYERS, MOST_PARAMETERS = 48, 6, 4, 30_000_000
ENCODERS = {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"}
DECODERS = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
HYBRID = "it has recurrent or convolutional layers"

# The first pattern that matches the whole of a setting's name gives its value.
SIZES = {
    r"(pad)_token_id": 1,
    r".*_token_(id|index)": 2,
    r"vocab_size.*|.*_vocab_size(?<!type_vocab_size).*": 256,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_(size|dim)": 32,
    r"(word_embed_proj|.*put_embedding)_(dim|size)": 32,
    r".*(intermediate|ffn|ff|mlp|inner|expert_hidden|ffn_hidden)_(size|dim).*|hidden_dim|dff|d_ff|d_inner": 32,
    r"(swa_|global_)?(num_attention_heads|n_heads?|num_heads|num_key_value_heads|num_kv_heads)": 2,
    r".*coder_attention_heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(v_|qk_|swa_|swa_v_|global_)?head_dim|kv_channels|.*lora_rank|hidden_size_per_layer_input": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|max_window_layers": 1,
    r"num_kv_shared_layers": 0,
    r"mamba_n_heads": 4,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size|attention_window|local_attention": WINDOW,
    r"keep_window_size|block_size|(local|lsh)_attn_chunk_length": 4,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 8,
    r"max_position_embeddings|n_positions": 128,
}
UNSET = (
    "vocab_size",
    "pad_token_id",
    "sliding_window",
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
)
DEPTH = r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth"
SWITCHES = re.compile(r"window|chunk|alibi|bidirect|conv|local|sparse|token_dropout|rotary|rope|relative|pos")
SPECIAL = {
    "xmod": {"default_language": "en_XX"},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "blenderbot": {"encoder_layers": 2, "decoder_layers": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "zaya": {"num_experts_per_tok": 1},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 2},
    "big_bird": {"attention_type": "original_full"},
    "codegen": {"n_head": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1},
    "reformer": {"axial_pos_embds": False, "attention_head_size": 16},
    "funnel": {"d_head": 16, "block_sizes": [1, 1], "truncate_seq": False, "separate_cls": False},
    "mobilebert": {"intra_bottleneck_size": 32},
}


def small_settings(default, shallow):
    """Settings for a narrow model of the same make, whose windows and chunks are shorter than the proof's sequences."""
    settings = {}
    depth = getattr(default, "num_hidden_layers", None)
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, hf.PreTrainedConfig):
            settings[name] = {**small_settings(value, shallow or name != "text_config"), "model_type": value.model_type}
        elif shallow and isinstance(value, list) and len(value) == depth:
            # Each kind of layer stays, and the last stays last.
            kinds = sorted({repr(kind): kind for kind in value}.values(), key=lambda kind: kind == value[-1])
            settings[name] = list(islice(cycle(kinds[::-1]), LAYERS))[::-1] if isinstance(value[0], str) else None
        elif type(value) is int and re.fullmatch(DEPTH, name):
            settings[name] = min(value, LAYERS) if shallow else value
        elif type(value) is int or (value is None and name in UNSET):
            settings[name] = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    settings = {name: value for name, value in settings.items() if value is not None}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return {**settings, **SPECIAL.get(default.model_type, {})}


def small_model(kind, causal, attention="sdpa", shallow=True, **changes):
    """Weights are large and none is 0, so that whatever can leak does."""
    default = hf.AutoConfig.for_model(kind)
    settings = small_settings(default, shallow)
    if causal and kind in ENCODERS:
        settings["causal" if kind == "xlm" else "is_decoder"] = True
    if "sliding_window" not in dir(configs.text_config(default)):  # a stray key must change nothing
        changes = {"sliding_window": WINDOW, **changes}
    settings.get("text_config", settings).update(changes)
    head = hf.AutoModelForCausalLM if causal or kind == "bert-generation" else hf.AutoModelForMaskedLM
    with torch.device("meta"):
        count = head.from_config(type(default)(**settings), attn_implementation=attention).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    model = head.from_config(type(default)(**settings), attn_implementation=attention, dtype=torch.float32).eval()
    for weights in model.parameters():
        if weights.requires_grad:  # others are tables of sines
            weights.data += 0.15 * torch.randn_like(weights)
    return model


def attend_by_lengths(module, query, key, value, mask, *, scaling=None, sliding_window=None, **options):
    """A stand-in for flash attention on the CPU. It too has no mask, and knows only the lengths that reach it."""
    places = torch.arange(query.shape[2])
    sequences = torch.bucketize(places, options.get("cu_seq_lens_q", places[:1]).long(), right=True)
    back = places[:, None] - places
    allowed = (sequences[:, None] == sequences) & (back.abs() < (sliding_window or len(places)))
    if options.get("is_causal", module.is_causal):
        allowed &= back >= 0
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, allowed, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


hf.AttentionInterface.register("lengths", attend_by_lengths)


def layout_for(model):
    config = copy.deepcopy(model.config)
    if config._attn_implementation == "lengths":
        config._attn_implementation = "flash_attention_2"
    return ml.layouts.HuggingFace(config)


def trial(kind, causal, attention, next_token=False, **changes):
    """What packing does to one small model, and that model's config."""
    for shallow in (True, False):
        try:
            model = small_model(kind, causal, attention, shallow, **changes)
            finding = packing_trial.try_packing(
                model, layout_for(model), SEQ_LEN, False if next_token else None, next_token
            )
        except Exception as error:
            finding = packing_trial.Finding(doubt="not built", detail=repr(error)[-200:])
        if not finding.doubt:
            return finding, model.config
        if attention != "eager" or changes:
            break
    return finding, None


def prove(kind, causal):
    """The finding under eager and, if the type has it, sdpa; the config; and the switches that make it leak."""
    finding, config = trial(kind, causal, "eager")
    if finding.fault or finding.doubt:
        return finding, config, {}
    if (second := trial(kind, causal, "sdpa")[0]).fault:
        return second, config, {}
    text = configs.text_config(config)
    names = [field.name for field in dataclasses.fields(text) if SWITCHES.search(field.name)]
    flips = {name: not value for name in names if isinstance(value := vars(text).get(name), bool)}
    leaky = {name: value for name, value in flips.items() if trial(kind, causal, "eager", **{name: value})[0].fault}
    return finding, config, leaky


def stays_one_way(kind, takes_lengths):
    """Whether a decoder fails to attend both ways, within each sequence, under any attention that it has."""
    attentions = ("eager", "sdpa", "lengths")[: 2 + takes_lengths]
    return any(trial(kind, True, attention, next_token=True)[0].fault for attention in attentions)


def results(kinds):
    """The tables of model_types.py, for these types."""
    found = {name: set() for name in ("PROVEN_ENCODERS", "PROVEN_DECODERS", "LOSE_LENGTHS", "ONE_WAY")}
    found |= {"LEAKS": {}, "LEAKY_SETTINGS": {}, "TEXT_TYPES": {}}
    lose_lengths = set()
    for kind in sorted(kinds):
        for causal, registry, proven in [(False, ENCODERS, "PROVEN_ENCODERS"), (True, DECODERS, "PROVEN_DECODERS")]:
            if kind not in registry:
                continue
            finding, config, leaky = prove(kind, causal)
            print(kind, "decoder:" if causal else "encoder:", finding, leaky or "", flush=True)
            if finding.doubt:
                continue
            text = configs.text_config(config)
            if finding.fault:
                hybrid = configs.layer_kinds(text) & configs.STATEFUL_LAYERS
                found["LEAKS"].setdefault(kind, HYBRID if hybrid else finding.fault)
                continue
            if config.model_type != kind:  # transformers built another type in its place, such as its text model
                continue
            found[proven].add(kind)
            if trial(kind, causal, "lengths")[0] != packing_trial.Finding():
                lose_lengths.add(kind)
            if causal and stays_one_way(kind, kind not in lose_lengths):
                found["ONE_WAY"].add(kind)
            if text is not config:
                found["TEXT_TYPES"][kind] = text.model_type
            if leaky:
                found["LEAKY_SETTINGS"].setdefault(text.model_type, {}).update(leaky)
    found["LOSE_LENGTHS"] = lose_lengths
    return found


def source(tables):
    reasons = {
        HYBRID: "HYBRID",
        packing_trial.TAKES_NO_PACKED_BATCH: "_NOT_TAKEN",
        packing_trial.MIXES: "_MIXES",
        packing_trial.DIFFERS: "_DIFFERS",
    }
    lines = [
        f'"""What packing does to each model type of transformers {hf.__version__}.',
        "",
        "Written by `python -m tests.models.proof`. Every masked and causal type was tried.",
        "LOSE_LENGTHS are proven, but don't pass the varlen lengths on to their attention, as flash attention needs.",
        "ONE_WAY are proven decoders that can't be made to attend both ways.",
        '"""',
        "",
        *(f'{name} = "{reason}"' for reason, name in reasons.items()),
        "",
        "# fmt: off",
    ]
    for name, table in tables.items():
        if isinstance(table, set):
            entries = [f'"{kind}",' for kind in sorted(table)]
        else:
            shown = {kind: reasons[value] if name == "LEAKS" else repr(value) for kind, value in sorted(table.items())}
            entries = [f'"{kind}": {value},'.replace("'", '"').replace(" ", "\0") for kind, value in shown.items()]
        body = textwrap.fill(" ".join(entries), 116, break_on_hyphens=False, break_long_words=False)
        lines += [f"{name} = {{", textwrap.indent(body.replace("\0", " "), "    "), "}"]
    return "\n".join([*lines, "# fmt: on", ""])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    tables = results(sys.argv[1:] or ENCODERS | DECODERS)
    if not sys.argv[1:]:
        Path(model_types.__file__).write_text(source(tables))
