"""The options of `compare`."""

from dataclasses import dataclass

from maskloom.declared import option
from maskloom.errors import check_count, check_flag, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    words: int | str | None = option(
        None, "N", "Words to score of each text.  [default: 2,000; for causal models, 50,000]", str
    )
    context: int | None = option(
        None, "N", "The most characters in a passage of text.  [default: 400; for causal models, 2,000]"
    )
    seed: int = option(0, "N", "Decides the sample of words, the held-out fifth and the fine-tuning seeds.")
    seeds: int = option(3, "N", "How many times each model is fine-tuned.")
    frozen: bool = option(False, None, "Train only a linear layer on the labels, which is much quicker.")
    epochs: int | None = option(None, "N", "Passes over the labels.  [default: 3, or enough for 100 steps]")
    learning_rate: float = option(5e-5, "RATE", "The peak rate in fine-tuning.")
    text_field: str | None = option(None, "FIELD", "The field with a record's text.  [default: text]")
    example_field: str | None = option(None, "FIELD", "The same, in labelled files only.  [default: --text-field]")
    label_field: str = option("label", "FIELD", "The field with an example's class.")
    good_field: str = option("sentence_good", "FIELD", "The field with a pair's better sentence.")
    bad_field: str = option("sentence_bad", "FIELD", "The field with a pair's worse sentence.")
    document_per: str = option("auto", "UNIT", "A document in plain text: file, line, paragraph or auto.")
    format: str | None = option(None, "NAME", "The format of every file, as in `maskloom build`.  [default: detected]")
    encoding: str | None = option(None, "NAME", "The encoding of files with no byte-order mark.  [default: utf-8]")
    on_error: str = option("fail", "fail|skip", "Stop at a bad record, or leave it out.")
    device: str | None = option(None, "NAME", "[default: cuda if there is one, else cpu]")
    trust_remote_code: bool = option(False, None, "Let the models run their own code.")

    def __post_init__(self) -> None:
        if self.words is not None:
            check_count("words", self.words, 1)
        for name, least in (("context", 40), ("epochs", 1)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), least)
        check_int("seed", self.seed, 0, 2**31)
        check_int("seeds", self.seeds, 1)
        check_number("learning_rate", self.learning_rate, 0, 1)
        check_flag("frozen", self.frozen)
        check_flag("trust_remote_code", self.trust_remote_code)
