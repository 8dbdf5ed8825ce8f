"""The command line. It handles arguments only, and imports torch only once there is work to do."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import InputError
from . import posthoc
from .options import (
    Categories,
    Config,
    Data,
    Decimal,
    Device,
    Encoding,
    GroupColumn,
    ImageColumn,
    Out,
    Overwrite,
    Resume,
    Run,
    Settings,
    Sheet,
    SplitColumn,
    TextColumn,
    listed,
    text,
)
from .terminal import notes_as_lines, tell

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# The user's own program runs outside typer, which would reinterpret its Ctrl-C and its errors.
_afterwards: list[Callable[[], None]] = []


def _parse_setting(given: str) -> tuple[str, Any]:
    name, _, value = given.partition("=")
    try:
        return name.strip().replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    except ValueError:
        raise InputError(
            f"--set takes NAME=VALUE, with a number, true, false or none as the value; got {given!r}."
        ) from None


@app.callback(invoke_without_command=True)
def excavate(
    context: typer.Context,
    task: Annotated[
        str | None, text("digits-add (default; needs no files), mnist-add, dsprites, cub or awa.", "NAME")
    ] = None,
    data: Data = None,
    table: Annotated[Path | None, Option(help="Your own data: csv, tsv, json, jsonl, parquet, xlsx or npz.")] = None,
    label: Annotated[str | None, text("The class to predict.")] = None,
    concepts: Annotated[str | None, text("The concepts that you labelled. Patterns like has_* work.", "A,B")] = None,
    bank: Annotated[str | None, text("Concepts kept from training, to score the discovered ones.", "X,Y")] = None,
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    features: Annotated[str | None, text("The input columns. Default: all others, less ids.", "A,B")] = None,
    ignore: Annotated[str | None, text("Columns that are not features.", "A,B")] = None,
    categories: Categories = None,
    numbers: Annotated[str | None, text("Features that are numbers, however they are spelled.", "A,B")] = None,
    split_column: SplitColumn = None,
    group_column: GroupColumn = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    method: Annotated[str | None, text("split (default), or paper for the published algorithm.", "NAME")] = None,
    schedule: Annotated[str | None, text("quick, or paper (hours on a CPU). Default: by method.", "NAME")] = None,
    max_concepts: Annotated[int | None, Option(help="Discover at most this many. Default: all; 10 for paper.")] = None,
    backbone: Annotated[str | None, text("mlp, cnn, paper-cnn, a timm model or a text encoder.", "NAME")] = None,
    fine_tune: Annotated[bool | None, Option("--fine-tune", help="Train a pretrained backbone first.")] = None,
    initial: Annotated[Path | None, Option(help="A trained CEM to excavate: a run folder or a checkpoint.")] = None,
    activation: Annotated[str | None, text("That checkpoint's. Default: leakyrelu.", "NAME")] = None,
    preprocessing: Annotated[str | None, text("That of its ResNet, as in 64,0.5,0.5.", "SIZE,MEAN,STD")] = None,
    seed: Annotated[int | None, Option(help="Governs the split and the run. Default: 0.")] = None,
    device: Device = None,
    backend: Annotated[str | None, text("auto (default), native, triton, cuml or torch.", "NAME")] = None,
    compile: Annotated[bool | None, Option(help="Force torch.compile on or off. Default: long runs on CUDA.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs in each training. Default: by method.")] = None,
    settings: Settings = None,
    config: Config = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a Concept Embedding Model, discover the concepts that it was not given, and retrain."""
    if context.invoked_subcommand is None:
        _run(context.params)
    elif any(context.params.values()) or 0 in (seed, max_concepts, compile):
        raise InputError(f"Put the options of {context.invoked_subcommand} after its name.")


def _run(flags: dict[str, Any]) -> None:
    from ..runs.options import checked, combined, read_options

    config, resume, overwrite = (flags.pop(name) for name in ("config", "resume", "overwrite"))
    given = checked(flags | {"settings": dict(map(_parse_setting, flags["settings"] or [])) or None}, Path())
    options = combined(read_options(Path(config)) if config else {}, given)
    if "data" in given and options.get("task") == "digits-add":
        raise InputError("digits-add needs no files. Leave out --data.")

    from ..runs.job import run_job
    from .summary import print_summary

    if ended := run_job(options, resume=resume, overwrite=overwrite):
        print_summary(*ended)


@app.command()
def educe(
    context: typer.Context,
    table: Annotated[Path | None, Option(help="csv, tsv, json, jsonl, parquet or xlsx.")] = None,
    text_column: TextColumn = None,
    label: Annotated[str | None, text("The class to predict.")] = None,
    max_concepts: Annotated[int | None, Option("--n-concepts", "--max-concepts", help="Default: 10.")] = None,
    backbone: Annotated[str | None, text("A text encoder, or a file of word vectors. Default: MiniLM.", "NAME")] = None,
    bank: Annotated[str | None, text("Labelled concepts to line the discovered ones up with.", "X,Y")] = None,
    categories: Categories = None,
    ignore: Annotated[str | None, text("Columns of ids that do not tie rows together.", "A,B")] = None,
    split_column: SplitColumn = None,
    group_column: GroupColumn = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Annotated[int | None, Option(help="Governs the split and the run. Default: 0.")] = None,
    device: Device = None,
    epochs: Annotated[int | None, Option(help="Default: about 1,200 steps.")] = None,
    settings: Settings = None,
    config: Config = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a text classifier that explains itself by excerpts, with no concept labels (EDUCE)."""
    _run(context.params | {"method": "educe"})


@app.command()
def predict(
    run: Run,
    table: Annotated[Path, Option(help="The new rows. Concept cells that are filled in act as interventions.")],
    column: Annotated[str | None, text("The images or texts, if not where the run had them.")] = None,
    interventions: Annotated[bool, Option(help="Whether to use the concept cells.")] = True,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    device: Device = None,
) -> None:
    """Print each row's class, concept probabilities and concept contributions as CSV."""
    from .saved import print_predictions

    print_predictions(
        run, table, device, column=column, intervene=interventions, decimal=decimal, sheet=sheet, encoding=encoding
    )


@app.command()
def export(
    run: Run, table: Annotated[Path | None, Option(help="Where the run's table is now, if it has moved.")] = None
) -> None:
    """Print the run's table as CSV, with the discovered labels beside each row."""
    from .saved import print_labels

    print_labels(run, table)


@app.command()
def review(
    run: Run,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="The review. Default: RUN/review.json.")] = None,
    suggest: Annotated[Path | None, Option(help="A word list, one to a line, to suggest names from.")] = None,
    suggest_with: Annotated[str | None, text("The Hugging Face model that suggests.", "NAME")] = None,
    out: Annotated[Path | None, Option(help="The reviewed run. Default: a new folder, RUN-reviewed.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out, or RUN itself.")] = False,
    device: Device = None,
) -> None:
    """Name, merge or drop discovered concepts, and refit."""
    from .saved import review_run

    review_run(run, file, suggest, suggest_with, out, overwrite, device)


@app.command()
def reproduce(
    context: typer.Context,
    tasks: Annotated[str, text("Of digits-add, mnist-add, dsprites, cub and awa.", "A,B")] = "mnist-add,dsprites,cub",
    methods: Annotated[str, text("Of split and paper.", "A,B")] = "split,paper",
    seeds: Annotated[str, text("One run for each.", "N,M")] = "0,1,2",
    schedule: Annotated[str, text("quick, or paper (days on a CPU).", "NAME")] = "quick",
    steps: Annotated[bool, Option(help="Draw Figure 2, which retrains once for each concept.")] = True,
    max_concepts: Annotated[int | None, Option(help="Discover at most this many.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs in each training. Default: by schedule.")] = None,
    data: Data = None,
    device: Device = None,
    out: Annotated[Path, Option(help="What has ended there is not run again.")] = Path("runs/reproduce"),
    resume: Annotated[bool, Option("--resume", help="Go on with the experiments last started in --out.")] = False,
) -> None:
    """Run the paper's experiments, with baselines, and write its figures and Table 3 as one report."""
    if not all(seed.isdecimal() for seed in listed(seeds)):
        raise InputError(f"--seeds takes whole numbers, as in 0,1,2; got {seeds!r}.")
    from ..runs.reproduce import planned, reproduce
    from .summary import print_study

    arguments: dict[str, Any] = {
        "tasks": listed(tasks),
        "methods": listed(methods),
        "seeds": [int(seed) for seed in listed(seeds)],
        "schedule": schedule,
        "data": data,
        "steps": steps,
        "max_concepts": max_concepts,
        "settings": None if epochs is None else {"epochs": epochs},
    }
    if resume:
        sources = {name: context.get_parameter_source("epochs" if name == "settings" else name) for name in arguments}
        given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
        arguments |= {name: value for name, value in planned(out).items() if name not in given}
    summary = reproduce(out, **arguments, device=device or "auto")
    if summary:
        print_study(out, summary)


posthoc.register(app)


@app.command()
def doctor(
    check: Annotated[bool, Option("--check", help="Also test and time each back end. Exits 1 on a failure.")] = False,
) -> None:
    """Show which devices and back ends were detected, and why."""
    from .doctor import print_checks, print_machine

    print_machine()
    if check and not print_checks():
        raise typer.Exit(1)


@app.command(context_settings={"allow_interspersed_args": False})
def accel(
    target: Annotated[str, Argument(metavar="SCRIPT", help="A Python file or, with -m, a module.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARGS]...", help="Passed on as they are.")] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run unchanged code with scikit-learn's KMeans and silhouette on our kernels."""
    from ..dropin.launch import prepare_accelerated

    _afterwards.append(prepare_accelerated(target, arguments or [], as_module=module))


def main() -> None:
    try:
        with notes_as_lines():
            app(prog_name="excavate")
    except (InputError, FloatingPointError, OSError) as error:
        tell(f"Error: {error}")
        sys.exit(2)
    except SystemExit:
        if not _afterwards:
            raise
    for run in _afterwards:
        run()
