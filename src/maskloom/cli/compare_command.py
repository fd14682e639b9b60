"""`maskloom compare`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from maskloom.cli.arguments import Json
from maskloom.cli.build_commands import TypedPath, named_paths
from maskloom.cli.declared_options import options_of
from maskloom.cli.eval_command import write_text
from maskloom.declared import show_options
from maskloom.errors import OptionError
from maskloom.evaluation.comparing.compare_options import CompareOptions


def compare(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...", help="Hub names or folders. The first is the baseline; a run alone brings its base."
        ),
    ],
    text: Annotated[
        list[str] | None, Option(metavar="[NAME=]PATH", help="Text that no model was trained on. May be repeated.")
    ] = None,
    labels: Annotated[list[str] | None, Option(metavar="PATH", help="Examples with a text and a label.")] = None,
    test_labels: Annotated[list[str] | None, Option(metavar="PATH", help="[default: a fifth of --labels]")] = None,
    pairs: Annotated[
        list[str] | None, Option(metavar="PATH", help="Good and bad sentences, as in BLiMP. Quote a glob.")
    ] = None,
    tokenizer: Annotated[str | None, Option(metavar="NAME_OR_PATH", help="[default: each model's own]")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page, with examples.")] = None,
    as_json: Json = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    **options: Any,
) -> None:
    """Tell whether one model is better than another, on your text or labels."""
    from maskloom import evaluation

    for model in filter(os.path.isfile, models):
        raise OptionError(
            f"{model}: is a file, and a model is a folder or a hub name. If it is data, put its option before it, or "
            "quote the glob."
        )
    texts = named_paths(text or [], None)
    if html:
        if html.is_file() and html.stat().st_size and html.suffix.lower() not in (".html", ".htm"):
            raise OptionError(f"--html {html} would overwrite a file that is not a page. Name another.")
        if not os.path.lexists(html):  # A path that can't be written should not cost a whole comparison.
            write_text(html, "", "x")
            html.unlink()
    files = {"labels": labels, "test_labels": test_labels, "pairs": pairs}
    options |= {name: list(map(TypedPath, paths)) for name, paths in files.items() if paths}
    result = evaluation.compare(models, text=texts, tokenizer=tokenizer, progress=not quiet, **options)
    print(result.to_json() if as_json else result)
    if html:
        write_text(html, result.to_html(), "w")


show_options(compare, options_of(CompareOptions))
