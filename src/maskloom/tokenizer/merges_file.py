"""A byte-level BPE tokenizer from GPT-2's vocab.json and merges.txt."""

import json
import re
from pathlib import Path

from maskloom.errors import InputError
from maskloom.tokenizer.definition import BYTE_OF_LETTER, Definition, added_token
from maskloom.tokenizer.vocab_file import ASK_TRANSFORMERS, Beside
from maskloom.tokenizer.vocabulary import MARKER

_LIKE_GPT2 = re.compile(r"(GPT2|CodeGen)Tokenizer(Fast)?|gpt2|gptj|gpt_neo|codegen")
_LIKE_ROBERTA = re.compile(r"(Roberta|Bart|Longformer|LED)Tokenizer(Fast)?|roberta|bart|longformer|led")
_ACROSS_SPLITS = re.compile(r"[!-&(-/:-@\[-`{-~][A-Za-zĊ]")
"""Punctuation before a letter or a line break. GPT-2 splits there before it merges; Llama 3 and Qwen 2 don't."""


def bpe_definition(path: Path, text: str, merges_path: Path, merges_text: str, beside: Beside) -> Definition:
    """The tokenizer.json of the two files. They don't say how text is split, so only GPT-2's way is taken."""
    try:
        vocab = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Save or copy it again.") from None
    if not isinstance(vocab, dict) or not all(type(id) is int and id >= 0 for id in vocab.values()):
        raise InputError(f"{path}: is not a mapping of tokens to ids. Save the tokenizer again.")
    kind = beside.tokenizer_class or str(beside.settings.get("model_type", ""))
    if kind and not (_LIKE_GPT2.fullmatch(kind) or _LIKE_ROBERTA.fullmatch(kind)):
        raise InputError(
            f"{path}: the config beside it names {kind!r}, which may split or frame text otherwise than GPT-2 and "
            f"RoBERTa do. {ASK_TRANSFORMERS}"
        )
    if beside.settings.get("add_bos_token"):
        raise InputError(f"{path}: the config beside it sets add_bos_token. {ASK_TRANSFORMERS}")
    merges = _read_merges(merges_path, merges_text, vocab) if "Ġ" in vocab else []
    learned = {first + second for first, second in merges}
    is_byte_level = "Ġ" in vocab and set(map(ord, "".join(learned))) <= BYTE_OF_LETTER.keys()
    if not is_byte_level or any(_ACROSS_SPLITS.search(piece) for piece in learned):
        raise InputError(
            f"{path}: is not byte-level BPE that splits like GPT-2's, and does not say how it splits. Give the "
            "tokenizer.json that its `tokenizers` object saves, or the object that transformers.AutoTokenizer loads."
        )
    added = beside.added_tokens(path)
    unmerged = [piece for piece, id in vocab.items() if len(piece) > 1 and piece not in learned and id not in added]
    specials = {vocab[piece]: added_token(piece, vocab[piece]) for piece in unmerged if MARKER.fullmatch(piece)}
    # RoBERTa fills its vocabulary up with a few tokens that no text can have.
    if len(unmerged) - len(specials) > 3 + len(vocab) // 100:
        raise InputError(
            f"{merges_path}: no merge makes {len(unmerged) - len(specials):,} of the tokens in {path.name}, so it is "
            "cut short or another tokenizer's. Save or copy both files again."
        )
    if vocab.get("<mask>") in specials:
        specials[vocab["<mask>"]]["lstrip"] = True  # it stands for a word together with the space before it
    prefix_space = bool(beside.settings.get("add_prefix_space"))
    by_byte = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
    framing = None
    if {"<s>", "</s>"} <= vocab.keys() and (_LIKE_ROBERTA.fullmatch(kind) if kind else "<mask>" in vocab):
        framing = by_byte | {"type": "RobertaProcessing", "cls": ["<s>", vocab["<s>"]], "sep": ["</s>", vocab["</s>"]]}
        specials.pop(vocab.get("<|endoftext|>"), None)  # RoBERTa has GPT-2's, as an ordinary token
    return {
        "version": "1.0",
        "added_tokens": [token for _, token in sorted((specials | added).items())],
        "pre_tokenizer": by_byte,
        "post_processor": framing,
        "decoder": by_byte,
        "model": {"type": "BPE", "vocab": vocab, "merges": [" ".join(merge) for merge in merges]},
    }


def _read_merges(path: Path, text: str, vocab: dict[str, int]) -> list[list[str]]:
    merges = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        merge = re.findall(r"[^ \t]+", line)
        if not merge or (number == 1 and line.startswith("#version")):
            continue
        if len(merge) != 2 or not all(piece in vocab for piece in (*merge, "".join(merge))):
            raise InputError(
                f"{path}:{number}: {line[:40]!r} is not two tokens of the vocabulary that join to a third. "
                f"If both files are of one tokenizer, it is not GPT-2's kind. {ASK_TRANSFORMERS}"
            )
        merges.append(merge)
    return merges
