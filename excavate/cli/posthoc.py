"""The commands that look into a trained model: their arguments."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ..errors import InputError
from .options import Decimal, Device, ImageColumn, Out, Overwrite, Seed, TextColumn, listed, text

Model = Annotated[str, text("A timm or Hugging Face classifier, torchvision/NAME, or file.py:function.", "NAME")]
Weights = Annotated[Path | None, Option(help="A state dict for the model.")]
Inputs = Annotated[Path, Option("--inputs", "--images", help="Examples of --target, or one subfolder for each class.")]
Target = Annotated[str | None, text("The class of the inputs: a number or a name.", "CLASS")]
Features = Annotated[str | None, text("The model's input columns, in order. Default: all.", "A,B")]
Logits = Annotated[str | None, text("Which of the model's outputs, by position or key. Default: found out.", "KEY")]
Layout = Annotated[str, text("mean, or channels-first or channels-last to name the feature axis.", "NAME")]
_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


def _given(arguments: dict[str, Any], *lists: str) -> tuple[Any, dict[str, Any]]:
    """The reader that the column options describe, and the other options with ``lists`` split at commas."""
    from ..data.examples import ExampleReader

    options: dict[str, Any] = {
        name: listed(value) if name in (*lists, "features") else value for name, value in arguments.items()
    }
    options.pop("context", None)
    if options["logits"] and options["logits"].removeprefix("-").isdecimal():
        options["logits"] = int(options["logits"])
    return ExampleReader(
        **{name: options.pop(name) for name in ("image_column", "text_column", "features", "decimal")}
    ), options


def scan(
    context: typer.Context,
    model: Model,
    concepts: Annotated[Path, Option("--concepts", "--library", help="A folder of named sets, or a labelled table.")],
    inputs: Inputs,
    random: Annotated[Path | None, Option(help="Counterexamples. Default: the table, or the other concepts.")] = None,
    target: Target = None,
    layers: Annotated[str | None, Option("--layers", "--layer", help="Default: the last three stages.")] = None,
    expect: Annotated[Path | None, Option(help="Lines such as 'striped matters for zebra', to check.")] = None,
    weights: Weights = None,
    logits: Logits = None,
    concept_columns: Annotated[str | None, text("The concepts, if --concepts is a table.", "A,B")] = None,
    hierarchy: Annotated[Path | None, Option(help="A table of parent and child concepts.")] = None,
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    features: Features = None,
    decimal: Decimal = None,
    pool: Annotated[
        str, text("For the CAVs: mean, channels-first, channels-last, or none to flatten.", "NAME")
    ] = "mean",
    classifier: Annotated[str, text("svm, ridge or mean.", "NAME")] = "svm",
    test: Annotated[str, text("permutation, or the paper's uncalibrated t-test.", "NAME")] = "permutation",
    runs: Annotated[int, Option(help="CAVs for each concept and layer.")] = 20,
    alpha: Annotated[float, Option(help="The chance of any false positive.")] = 0.05,
    dream: Annotated[bool, Option("--dream", help="Add each CAV's DeepDream to the report.")] = False,
    seed: Seed = 0,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    reader, options = _given(locals(), "concept_columns", "target", "layers")
    from ..runs.audits import run_scan
    from .findings import print_scan

    options["pool"] = None if pool == "none" else pool
    folder, audit = run_scan(context.info_name or "tcav", reader, **options)
    print_scan(folder, audit)
    raise typer.Exit(_STATUS[audit.outcome])


def ace(
    model: Model,
    inputs: Annotated[Path, Option("--images", "--inputs", help="Images, texts or rows of the class.")],
    random: Annotated[Path | None, Option(help="Other examples. Default: the class's other units.")] = None,
    target: Target = None,
    layer: Annotated[str | None, text("Default: the model's last stage.", "NAME")] = None,
    mode: Annotated[str | None, text("segments (default); or, for images, fast or whole.", "NAME")] = None,
    fast: Annotated[bool, Option("--fast", help="The same as --mode fast.")] = False,
    clusters: Annotated[int, Option(help="At most this many concepts.")] = 25,
    evaluate: Annotated[bool, Option(help="Evaluate on 40 % of the examples, if there are 20 or more.")] = True,
    evaluate_on: Annotated[Path | None, Option(help="Evaluate on these instead.")] = None,
    weights: Weights = None,
    logits: Logits = None,
    pool: Layout = "mean",
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    features: Features = None,
    decimal: Decimal = None,
    groups: Annotated[str | None, text("Columns that go together. Default: each alone.", "A,B;C,D")] = None,
    seed: Seed = 0,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Discover the concepts of one class in any trained model (ACE)."""
    reader, options = _given(locals(), "target")
    from ..runs.explanations import run_ace
    from .findings import print_ace

    if fast and mode not in (None, "fast"):
        raise InputError(f"--fast is --mode fast, and cannot go with --mode {mode}.")
    options["mode"] = "fast" if options.pop("fast") else mode or "segments"
    print_ace(*run_ace(reader, **options))


def complete(
    model: Model,
    inputs: Annotated[
        Path, Option("--inputs", "--images", "--table", help="One subfolder for each class, or a table.")
    ],
    label: Annotated[str | None, text("The table's classes. Default: the model's own predictions.")] = None,
    layer: Annotated[str | None, text("Default: the input of the last linear layer.", "NAME")] = None,
    concepts: Annotated[int | None, Option(help="How many to discover. Default: 8.")] = None,
    method: Annotated[str | None, text("completeness (default), pca or kmeans.", "NAME")] = None,
    vectors: Annotated[Path | None, Option(help="Score these vectors (.npy), such as those of ace, instead.")] = None,
    weights: Weights = None,
    logits: Logits = None,
    pool: Layout = "mean",
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    features: Features = None,
    decimal: Decimal = None,
    seed: Seed = 0,
    device: Device = None,
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Find concepts that explain a trained model, say how completely, and give each its share."""
    reader, options = _given(locals())
    from ..runs.explanations import run_completeness
    from .findings import print_completeness

    print_completeness(*run_completeness(reader, **options))


def register(app: typer.Typer) -> None:
    app.command("tcav", help="Test how much each concept matters to a trained model's classes.")(scan)
    app.command("audit", help="Scan a concept library against expectations. Exits 1 on a failure, 3 if unsure.")(scan)
    app.command()(ace)
    app.command()(complete)
