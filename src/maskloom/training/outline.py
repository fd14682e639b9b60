"""What a run will do. `maskloom plan` prints it, and `train` does before its first step."""

from typing import Any

from maskloom.building.account import counted
from maskloom.models.kinds import unwrapped
from maskloom.report.run_summary import part_table, parts_of_run, stages_of, table_lines
from maskloom.stream.mix import corpora_of
from maskloom.training.data import TrainingBatches
from maskloom.training.materials import Materials
from maskloom.training.model_card import method_facts, recipe_table
from maskloom.training.options import TrainOptions
from maskloom.training.plan import RunPlan
from maskloom.training.planning import first_step_rows
from maskloom.training.run_state import Method
from maskloom.training.saved_recipe import train_section


def outline(
    found: Materials, options: TrainOptions, method: Method, plan: RunPlan, batches: TrainingBatches
) -> tuple[dict[str, Any], list[str]]:
    """As plain values, and as lines."""
    source, loader, accumulation = found.source, batches.loader, options.grad_accum_steps
    assert source.tokenizer is not None
    stages, parts = stages_of(loader, accumulation), parts_of_run(loader, plan.end)
    first = loader.run.stages[0]
    rows = first_step_rows(loader, options, loader.world_size)
    taken = sum(each.steps for each in loader.schedule(0).ranges) if stages else 0
    figures = {
        "model": source.config.model_type,
        "weights": sum(values.numel() for values in unwrapped(source.module).base_model.parameters()),
        "vocab_size": source.tokenizer.vocab_size,
        "added_words": source.tokenizer.vocab_size - found.tokenizer.vocab_size,
        "steps": -(-taken // accumulation) or -(-plan.end // rows),
        "rows": plan.end,
        "tokens": sum(stage["tokens"] for stage in stages) or round(plan.end * batches.text_per_row),
        "held_out_tokens": sum(corpus.num_tokens for corpus in found.held_out.values()),
    }
    corpora, origin = corpora_of(found.training).values(), "scratch" if source.is_untrained else source.name or "Python"
    data = f"{sum(map(len, corpora)):,} documents, {sum(each.num_tokens for each in corpora):,} tokens"
    epochs = f", {plan.end / loader.num_rows:.3g} times through the data" if loader.num_rows and not stages else ""
    step = f"{counted(rows, 'row')} of {first.shape.seq_len:,} tokens: batch_size {first.first_batch_size:,}"
    length = f"{counted(figures['steps'], 'step')}, {counted(plan.end, 'row')}"
    held_out = sum(map(len, found.held_out.values()))
    facts = [
        ("model", f"{figures['model']} from {origin}, with {figures['weights']:,} weights besides its head"),
        ("model keys", ", ".join(f"{key}={value}" for key, value in source.changes.items())),
        ("vocabulary", f"{figures['vocab_size']:,} tokens"),
        ("added words", f"{figures['added_words']:,}" if options.add_words else ""),
        *((name, line) for name, account in found.accounts.items() for line in account.lines()),
        ("data", data if corpora else "records"),
        ("held out", f"{counted(held_out, 'document')}, {figures['held_out_tokens']:,} tokens"),
        ("also scored", ", ".join(found.named)),
        ("length", f"{length}, about {figures['tokens']:,} tokens{epochs}"),
        ("first step", f"{step} × world_size {loader.world_size} × grad_accum_steps {accumulation}"),
        *method_facts(method, plan),
    ]
    recipe = recipe_table(loader, accumulation)
    if not stages:
        facts += zip(*recipe, strict=True)
    lines = [f"{name:14} {text}" for name, text in facts if text]
    if stages:
        lines += ["", *table_lines([row[:-2] for row in recipe]), ""]
        lines += [f"stage {row[0]}: {row[-2]}, {row[-1]}" for row in recipe[1:]]
    if parts:
        lines += ["", *table_lines(part_table(parts))]
    return {**figures, "train": train_section(options, method, plan), "stages": stages, "parts": parts}, lines
