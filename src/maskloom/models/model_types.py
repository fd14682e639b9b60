"""What packing does to each model type of transformers 5.27.1.

Written by `python -m tests.models.proof`. Every masked and causal type was tried.
LOSE_LENGTHS are proven, but don't pass the varlen lengths on to their attention, as flash attention needs.
ONE_WAY are proven decoders that can't be made to attend both ways.
"""

HYBRID = "it has recurrent or convolutional layers"
_NOT_TAKEN = "it does not take a packed batch"
_MIXES = "a sequence's logits change with its neighbours"
_DIFFERS = "a sequence gets other logits than it does alone"

# fmt: off
PROVEN_ENCODERS = {
    "albert", "bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "distilbert", "electra", "ernie",
    "esmc", "eurobert", "gte", "ibert", "jina_embeddings_v3", "luke", "megatron-bert", "modernbert", "modernvbert",
    "mpnet", "nomic_bert", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "squeezebert", "tapas",
    "xlm-roberta", "xlm-roberta-xl", "xmod",
}
PROVEN_DECODERS = {
    "afmoe", "apertus", "apertus1p5_text", "arcee", "aria_text", "axk1", "beam", "bert", "bert-generation", "big_bird",
    "biogpt", "bitnet", "camembert", "codegen", "cohere", "cohere2", "cohere2_moe", "ctrl", "cwm", "data2vec-text",
    "deepseek_v2", "deepseek_v3", "diffllama", "doge", "dory", "dots1", "electra", "ergo", "ernie", "ernie4_5",
    "ernie4_5_moe", "exaone", "exaone4", "exaone_moe", "falcon", "flex_olmo", "flint", "fuyu", "gemma", "gemma2",
    "gemma3", "gemma3_text", "gemma3n_text", "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "git",
    "glm", "glm4", "glm4_moe", "glm4_moe_lite", "got_ocr2", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox",
    "gpt_neox_japanese", "gpt_oss", "gptj", "granite", "granite_swa", "granitemoe", "granitemoe_swa",
    "granitemoeshared", "helium", "hrm_text", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3", "hyperclovax", "internlm3",
    "iquestcoder", "jais2", "jetmoe", "kolibri1", "laguna", "lfm2", "llama", "llama4_text", "megatron-bert", "mellum",
    "mimo_v2_flash", "minicpm3", "minicpm5_moe", "minimax_m2", "minimax_m3_vl_text", "ministral", "ministral3",
    "mistral", "mixtral", "modernbert-decoder", "moshi", "moss_transcribe_diarize", "mpt", "nanochat", "nemotron",
    "olmo", "olmo2", "olmo3", "olmoe", "opt", "param2moe", "persimmon", "phi", "phi3", "phi4_multimodal", "phimoe",
    "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer",
    "sarvam_mla", "sarvam_moe", "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2", "vaultgemma", "whisper",
    "xglm", "xlm-roberta", "xlm-roberta-xl", "xmod", "youtu",
}
LOSE_LENGTHS = {
    "afmoe", "big_bird", "doge", "dory", "falcon", "git", "gpt_neo", "gpt_neox_japanese", "hrm_text", "ibert", "luke",
    "megatron-bert", "mpnet", "mpt", "nemotron", "rembert", "roformer", "squeezebert", "stablelm", "tapas", "xglm",
}
ONE_WAY = {
    "gpt_neo",
}
LEAKS = {
    "axk2": _NOT_TAKEN, "bailing_hybrid": HYBRID, "bamba": HYBRID, "bart": _MIXES, "bigbird_pegasus": _DIFFERS,
    "blenderbot": _DIFFERS, "blenderbot-small": _DIFFERS, "bloom": _NOT_TAKEN, "convbert": _MIXES, "cpmant": _MIXES,
    "deberta": _NOT_TAKEN, "deberta-v2": _NOT_TAKEN, "deepseek_v32": _NOT_TAKEN, "deepseek_v4": _NOT_TAKEN,
    "esm": _NOT_TAKEN, "falcon_h1": HYBRID, "falcon_mamba": HYBRID, "flaubert": _NOT_TAKEN, "fnet": _MIXES,
    "funnel": _NOT_TAKEN, "glm_moe_dsa": _NOT_TAKEN, "granitemoehybrid": HYBRID, "hy_v4": _NOT_TAKEN,
    "inkling2_loop_text": HYBRID, "inkling2_text": HYBRID, "inkling_text": HYBRID, "jamba": HYBRID,
    "kimi_linear": HYBRID, "lara_mini": HYBRID, "layoutlm": _NOT_TAKEN, "lfm2_moe": HYBRID, "lfm3": HYBRID,
    "longformer": _NOT_TAKEN, "mamba": HYBRID, "mamba2": HYBRID, "marian": _DIFFERS, "mbart": _MIXES, "minimax": HYBRID,
    "mobilebert": _MIXES, "mra": _DIFFERS, "mvp": _MIXES, "nemotron_h": HYBRID, "neomme": _NOT_TAKEN,
    "nystromformer": _MIXES, "olmo_hybrid": HYBRID, "openai-gpt": _NOT_TAKEN, "pegasus": _DIFFERS,
    "perceiver": _NOT_TAKEN, "plbart": _DIFFERS, "prophetnet": _NOT_TAKEN, "qwen3_5": HYBRID, "qwen3_5_moe": HYBRID,
    "qwen3_5_moe_text": HYBRID, "qwen3_5_text": HYBRID, "qwen3_next": HYBRID, "qwen4": HYBRID, "qwen4_moe": HYBRID,
    "qwen4_moe_text": HYBRID, "qwen4_text": HYBRID, "recurrent_gemma": HYBRID, "reformer": _NOT_TAKEN, "rwkv": _MIXES,
    "trocr": _DIFFERS, "ultrabert": _NOT_TAKEN, "ultravbert": _NOT_TAKEN, "xlm": _NOT_TAKEN, "xlnet": _NOT_TAKEN,
    "xlstm": _MIXES, "yoso": _NOT_TAKEN, "zamba": HYBRID, "zamba2": HYBRID, "zaya": HYBRID,
}
LEAKY_SETTINGS = {
    "falcon": {"alibi": True}, "roformer": {"rotary_value": True},
}
TEXT_TYPES = {
    "fuyu": "persimmon", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "gemma4_unified": "gemma4_unified_text",
    "got_ocr2": "qwen2", "modernvbert": "modernbert", "moss_transcribe_diarize": "qwen3",
}
# fmt: on
