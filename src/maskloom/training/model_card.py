"""A run's facts as tables, and the model card that holds them. They get shared, so they name no file or folder."""

import re

import yaml

from maskloom.loader import Loader
from maskloom.markup import printable
from maskloom.models.loading import HEADS
from maskloom.objectives import Custom
from maskloom.report.run_summary import Table, stage_table, stages_of
from maskloom.report.statistics import as_written
from maskloom.stream.mix import Mix, corpora_of
from maskloom.training.model import ModelSource
from maskloom.training.plan import RunPlan
from maskloom.training.run_state import Losses, Method, RunState

_MOST_ROWS = 20


def facts(source: ModelSource, loader: Loader, state: RunState, after: Losses | None) -> Table:
    origin = source.public_name if source.name == source.public_name else "a local model"
    corpora, plan, held_out = corpora_of(loader.data).values(), state.plan, "none"
    data = f"{sum(map(len, corpora)):,} documents, {sum(corpus.num_tokens for corpus in corpora):,} tokens"
    if state.before and state.before.overall is not None and after and after.overall is not None:
        held_out = f"{state.before.overall:.3f} before, {after.overall:.3f} after"
    return [
        ("model", f"{source.config.model_type}, from {'scratch' if source.is_new else origin}"),
        ("held-out loss", held_out),
        *([("not scored", leak_count(state))] if state.leaked_documents else []),
        ("trained for", f"{state.step:,} steps, {state.tokens:,} tokens"),
        ("data", data if corpora else "records"),
        *([("parts", repr(loader.data))] if isinstance(loader.data, Mix) else []),
        *([("added words", f"{len(state.words.merges):,}")] if state.words and state.words.merges else []),
        *([("branched from", state.branch)] if state.branch else []),
        *method_facts(state.method, plan),
    ]


def leak_count(state: RunState) -> str:
    among = sum(each.among for each in state.leaks.values())
    is_whole = all(each.is_whole for each in state.leaks.values())
    text = "the training text" if is_whole else "the training text that was checked"
    return f"{state.leaked_documents:,} of {among:,} held-out documents, which mostly occur in {text}"


def method_facts(method: Method, plan: RunPlan) -> Table:
    optimizer = "Muon for the hidden matrices and AdamW for the rest" if method.optimizer == "muon" else "AdamW"
    settings = f"betas {method.betas[0]:g} and {method.betas[1]:g}, weight decay {method.weight_decay:g}"
    peaks = ", ".join(f"{rate:.3g}" for rate in (plan.rates if len(set(plan.rates)) > 1 else plan.rates[:1]))
    share = max(0, 1 - plan.decay_start / plan.progress[-1])
    decays = {"linear": "falling linearly to 0", "cosine": "falling to 0 along a cosine"}
    decays["wsd"] = f"held, and falling to 0 over the last {share:.0%} (wsd)" if share else "held (wsd)"
    return [
        ("optimizer", f"{optimizer}, with {settings}, and {plan.step_rows:,} rows in the first step"),
        ("learning rate", f"{peaks} after a warm-up of {plan.warmup:,} rows, then {decays[plan.schedule]}"),
        ("dropout", "the model's own" if method.dropout is None else f"{method.dropout:g}"),
    ]


def recipe_table(loader: Loader, grad_accum_steps: int) -> Table:
    rows: Table = [("each row", "objective")]
    for stage in loader.run.stages:
        recipe = stage.recipe
        # A function's repr may hold paths and text.
        objective = "a custom one" if isinstance(recipe.objective, Custom) else as_written(recipe.objective)
        rows.append((f"{stage.shape.seq_len:,} tokens: {as_written(recipe.rows)}", objective))
    stages = stage_table(stages_of(loader, grad_accum_steps)) if loader.recipe.stages else [(), ()]
    return [(*stage, *row) for stage, row in zip(stages, rows, strict=True)]


def changes(before: Losses | None, after: Losses | None) -> dict[str, tuple[float, float]]:
    """The losses of each part and named set, the one that gained least first."""
    was, now = (losses.parts if losses else {} for losses in (before, after))
    both = {name: (was[name], now[name]) for name in now if name in was}
    return dict(sorted(both.items(), key=lambda part: part[1][0] - part[1][1]))


def loss_table(before: Losses | None, after: Losses | None) -> Table:
    rows = [(name, f"{was:.3f}", f"{now:.3f}") for name, (was, now) in changes(before, after).items()]
    return [("held-out loss of", "before", "after"), *rows] if rows else []


def verdicts(state: RunState, after: Losses | None, is_finished: bool) -> list[str]:
    """Which model was kept, or how far the run is. Any further sentences say what got worse."""
    first = f"Unfinished: at step {state.step:,}, {state.plan.share_at(after.position if after else 0):.0%} of the run."
    if is_finished and after:
        reason = ", the last" if after.step == state.step else f" of {state.step:,}, as its held-out loss was lower"
        first = f"The model was kept from step {after.step:,}{reason}."
    said, parts = [first], changes(state.before, after)
    was, now = (losses.overall if losses else None for losses in (state.before, after))
    if was is not None and now is not None and round(now, 3) > round(was, 3):
        said.append(f"The model got worse: its held-out loss rose from {was:.3f} to {now:.3f}.")
    worse = [name for name, (was, now) in parts.items() if round(now, 3) > round(was, 3)]
    if worse:
        said.append(f"It got worse on {len(worse):,} of {len(parts):,} parts and named sets, most on {worse[0]}.")
    return said


def model_card(source: ModelSource, loader: Loader, recipe: Table, state: RunState, kept: Losses) -> str:
    head, task = HEADS[source.kind], "fill-mask" if source.kind == "masked" else "text-generation"
    if loader.shape.next_token:  # it is an encoder now
        head, task = "AutoModel", "feature-extraction"
    front = {"library_name": "peft" if hasattr(source.module, "peft_config") else "transformers", "pipeline_tag": task}
    inherited = {"base_model": source.public_name, "license": source.licence}
    front |= {key: value for key, value in inherited.items() if value and not source.is_new}
    trust = ", trust_remote_code=True" if getattr(source.config, "auto_map", None) else ""
    sections = [
        f"---\n{yaml.safe_dump(front)}---\n\n# A {source.config.model_type} model, trained with maskloom",
        " ".join(map(_escaped, verdicts(state, kept, is_finished=True))),
        f"```python\nfrom transformers import {head}, AutoTokenizer",
        f'name = "."  # this folder, or its name on the Hub\ntokenizer = AutoTokenizer.from_pretrained(name{trust})\n'
        f"model = {head}.from_pretrained(name{trust})\n```",
        _markdown([("", ""), *facts(source, loader, state, kept)]),
        _markdown(recipe),
        _markdown(loss_table(state.before, kept)),
    ]
    return "\n\n".join(section.removesuffix("\n") for section in sections if section) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", printable(text))


def _markdown(table: Table) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1 : _MOST_ROWS + 1]] if table else []
    more = "\nThe rest are in `report.html`." if len(table) > _MOST_ROWS + 1 else ""
    return "".join(f"| {' | '.join(map(_escaped, row))} |\n" for row in rows) + more
