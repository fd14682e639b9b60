"""What `--help` prints."""

from typing import Any

from typer.core import TyperCommand

# Written out, since importing the recipe would slow `--help` down. A test checks that no key is missing.
RECIPE_KEYS = """\b
Recipe keys, with their defaults. Give them as KEY=VALUE, or in a --config file:
  size       seq_len=512 batch_size=64
  rows       rows.kind=sentences, chunks or pairs
    any        rows.pack=false rows.max_per_row rows.ends
    sentences  rows.min_tokens=1 rows.short_prob=0
    chunks     rows.tail=pad rows.across_documents=false rows.frame=true
               rows.add_separator=true
    pairs      rows.task=nsp rows.short_prob=0.1
  objective  objective.kind=mlm, causal, span_corruption or diffusion
    mlm        objective.rate=0.15 objective.unit=token objective.count=exact
               objective.mask_share=0.8 objective.random_share=0.1
               objective.span_p=0.2 objective.max_span=10 objective.power=1
               objective.max_predictions objective.word_weights
               objective.all_occurrences=false objective.next_token=false
    others     objective.mean_span=3 objective.min_rate=0.001
  layout     layout=hf, segments, varlen, bert, static or triple
  order      seed=0 shuffle=true shuffle_window=1024 last=drop epoch
  stages     stages.0.tokens stages.0.seq_len and so on, after a --config
  ranks      rank world_size
  loading    threads prefetch=2 check=false framework=numpy device
  data       data.select data.where data.split data.mix_by data.mix data.by
    records    data.seq_len data.max_predictions data.masked data.check_crc
    URLs       data.storage_options data.cache_limit
"""


class Command(TyperCommand):
    """Shows each argument as its metavar. Typer 0.30 would add brackets and a Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        with formatter.section("Arguments"):
            # Typer before 0.26 loses an argument's help under Click 8.5.
            formatter.write_dl([(each.metavar, each.help or "") for each in arguments])
        with formatter.section("Options"):
            formatter.write_dl([each.get_help_record(ctx) for each in parameters if each.param_type_name == "option"])
