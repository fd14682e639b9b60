"""Small models with real architectures and random weights, and the slow, plain way to score them."""

from functools import cache

import torch
import transformers

import maskloom as ml
from tests.support import BERT, GPT2, PROSE, ROBERTA, SMOLLM

_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {**_ENCODER, "num_key_value_heads": 2}
KINDS = {
    "gpt2": (GPT2, "GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128}),
    "llama": (SMOLLM, "LlamaForCausalLM", {**_DECODER, "hidden_size": 32, "intermediate_size": 64}),
    "capped": (GPT2, "Gemma2ForCausalLM", {**_DECODER, "head_dim": 8, "final_logit_softcapping": 2.0}),
    "bert": (BERT, "BertForMaskedLM", _ENCODER),
    "roberta": (ROBERTA, "RobertaForMaskedLM", {**_ENCODER, "max_position_embeddings": 130}),
    "mobilebert": (BERT, "MobileBertForMaskedLM", {**_ENCODER, "embedding_size": 8, "intra_bottleneck_size": 8}),
}

_WORDS = " ".join(PROSE).split()
TEXTS = [" ".join(_WORDS[300 * number :][: 3 + number * 7 % 19]) for number in range(14)]
TEXTS += ["She named the cat Bartholomew", "Il a bu un café 🙂"]


@cache
def tokenizer(name):
    return ml.Tokenizer(name)


@cache
def reference_tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def tiny(kind):
    """A model, and the name of its tokenizer."""
    name, architecture, sizes = KINDS[kind]
    architecture = getattr(transformers, architecture)
    torch.manual_seed(0)
    config = architecture.config_class(vocab_size=tokenizer(name).vocab_size, initializer_range=0.5, **sizes)
    return architecture(config).eval(), name


def decoder_as_encoder():
    """As `MLM(next_token=True)` leaves it. Its tokenizer is BERT's."""
    torch.manual_seed(0)
    sizes = {**_DECODER, "vocab_size": tokenizer(BERT).vocab_size, "initializer_range": 0.5}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(is_causal=False, **sizes)).eval()


def naive(model, name, texts, target, early=0):
    """(target, predicted, log probability) of each passage: one at a time, with every logit and none of our code."""
    reference, results = reference_tokenizer(name), []
    stop_at_words = 2 * sum(text[-1].isalnum() for text in texts) > len(texts)
    for text in texts:
        ids = reference.encode(text, add_special_tokens=False)
        word = reference.encode(" " + text.split(" ")[-1], add_special_tokens=False)
        labels = word if target == "word" else ids[-1:]
        context = ids[: -len(labels)]
        row, after = ids, 1
        if early or type(model).__name__.endswith("ForMaskedLM"):
            stop = reference.encode(".", add_special_tokens=False) if stop_at_words else []
            masks = [reference.mask_token_id] * len(labels)
            row, after = (
                [reference.cls_token_id, *context, *masks, *stop, reference.sep_token_id],
                1 + len(stop) + early,
            )
        with torch.no_grad():
            scores = model(torch.tensor([row])).logits[0, -len(labels) - after : -after].double().log_softmax(-1)
        results.append(
            (tuple(labels), tuple(scores.argmax(-1).tolist()), scores[range(len(labels)), labels].sum().item())
        )
    return results
