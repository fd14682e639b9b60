"""Small models with vocabularies trained on the spot, and the slow, plain way to score them."""

import copy
import math
import random
import re
from functools import cache

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import maskloom as ml

SPECIALS = {
    "cls_token": "[CLS]",
    "pad_token": "[PAD]",
    "sep_token": "[SEP]",
    "unk_token": "[UNK]",
    "mask_token": "[MASK]",
}
ANIMALS, TOOLS = ["cat", "horse", "walrus", "otter"], ["hammer", "chisel", "spanner", "saw"]
_LETTERS = "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789 é [ ] . , ' 我们喜欢吃中国菜。今天气很好"


def sentence(number, nouns=(*ANIMALS, *TOOLS)):
    choose = random.Random(number).choice
    who, verb = choose(["Maria", "Bob", "Nobody", "The café"]), choose(["sees", "wants", "can't find"])
    return f"{who} {verb} the {choose(['old', 'small', 'red'])} {choose(nouns)}, on day {number}."


TEXTS = [sentence(number) for number in range(40)]
PAIRS = [{"sentence_good": text, "sentence_bad": " ".join(text.split()[::-1])} for text in TEXTS[:20]]


def examples(numbers, labels=("animal", "tool")):
    return [{"text": sentence(n, (ANIMALS, TOOLS)[n % 2]), "label": labels[n % 2]} for n in numbers]


def wrapped(library):
    library.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 0), ("[SEP]", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=library, **SPECIALS)


@cache
def vocabulary(kind, text=(*TEXTS, _LETTERS, *["我们喜欢吃中国菜。"] * 20)):
    options = {"special_tokens": list(SPECIALS.values()), "show_progress": False}
    if kind in ("wordpiece", "uncased"):
        # WordPiece's trainer gives another vocabulary each time.
        letters = sorted(set("".join(text)) - {" "})
        pieces = [
            *SPECIALS.values(),
            *letters,
            *(f"##{each}" for each in letters),
            "the",
            "day",
            "ham",
            "##mer",
            "##er",
        ]
        library = tokenizers.Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}))
        library.normalizer = normalizers.BertNormalizer(lowercase=kind == "uncased")
        library.pre_tokenizer, library.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return wrapped(library)
    if kind == "bytes":
        library = tokenizers.Tokenizer(models.BPE())
        library.pre_tokenizer, library.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    else:
        library = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
        library.pre_tokenizer, library.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=120, **options)  # with no unknown token, it drops what it lacks
        if kind == "unigram":
            trainer = trainers.UnigramTrainer(vocab_size=120, unk_token="[UNK]", **options)
    library.train_from_iterator(text, trainer)
    return wrapped(library)


def model(kind="wordpiece", architecture="BertForMaskedLM", tokenizer=None, **sizes):
    """(model, tokenizer), with random weights."""
    tokenizer = tokenizer or vocabulary(kind)
    defaults = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    defaults |= {"initializer_range": 0.3, "max_position_embeddings": 128, "pad_token_id": tokenizer.pad_token_id}
    architecture = getattr(transformers, architecture)
    torch.manual_seed(0)
    return architecture(architecture.config_class(vocab_size=len(tokenizer), **defaults | sizes)).eval(), tokenizer


@cache
def trained():
    """It has learnt which tokens are common in `TEXTS`."""
    network, tokenizer = model(initializer_range=0.02)
    ids = torch.tensor(tokenizer.encode(" ".join(TEXTS)))
    network.cls.predictions.bias.data.copy_((ids.bincount(minlength=len(tokenizer)) + 0.01).log())
    return network, tokenizer


def changed(pair, change):
    network = copy.deepcopy(pair[0])
    torch.manual_seed(1)
    for weights in network.parameters():
        change(weights.data)
    return network, pair[1]


def saved(pair, folder):
    for each in pair:
        each.save_pretrained(folder)
    return str(folder)


def compare(models, **options):
    return ml.evaluation.compare(models, progress=False, **options)


@torch.no_grad()
def naive_nats(pair, text, words=None, early=0):
    """One mask at a time, with every logit and none of our code. `words` gives each character's word."""
    network, tokenizer = pair
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True)
    ids, total = encoded.input_ids, 0.0
    of_token = (
        [None if end == 0 else words[end - 1] for _, end in encoded.offset_mapping] if words else encoded.word_ids()
    )
    for place in range(1, len(ids) - 1):
        row = [
            tokenizer.mask_token_id if at >= place and of_token[at] == of_token[place] else id
            for at, id in enumerate(ids)
        ]
        total -= network(torch.tensor([row])).logits[0, place - early].double().log_softmax(-1)[ids[place]].item()
    return total


def naive_bits_per_byte(pair, texts, early=0):
    nats = 0
    for text in texts:
        words = [number for number, word in enumerate(re.findall(r" ?\S+", text)) for _ in word]
        nats += naive_nats(pair, text, words, early)
    return nats / math.log(2) / len("".join(texts).replace(" ", "").encode())
