"""The command line. It handles arguments only, and imports torch only once there is work to do."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import InputError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
# The user's own program runs outside typer, which would reinterpret its Ctrl-C and its errors.
_afterwards: list[Callable[[], None]] = []


def _parse_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    except ValueError:
        raise InputError(
            f"--set takes NAME=VALUE, with a number, true, false or none as the value; got {text!r}."
        ) from None


@app.callback(invoke_without_command=True)
def excavate(
    context: typer.Context,
    task: Annotated[str, Option(help="digits-add (needs no files) or mnist-add.")] = "digits-add",
    data: Annotated[Path | None, Option(help="The folder that holds MNIST/raw. Default: $EXCAVATE_DATA.")] = None,
    method: Annotated[str, Option(help="split, or paper for the published algorithm.")] = "split",
    max_concepts: Annotated[int | None, Option(help="Discover at most this many. Default: all; 10 for paper.")] = None,
    seed: Annotated[int, Option(help="Draws the task's examples, and governs the run.")] = 0,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    backend: Annotated[str, Option(help="auto, native, triton, cuml or torch.")] = "auto",
    backbone: Annotated[str | None, Option(help="mlp, cnn or paper-cnn. Default: by method.")] = None,
    compile: Annotated[bool | None, Option(help="Force torch.compile on or off. Default: long runs on CUDA.")] = None,
    epochs: Annotated[int | None, Option(help="Epochs in each training. Default: by method.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting of the method; repeatable.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one under runs/.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier run in --out.")] = False,
) -> None:
    """Train a Concept Embedding Model, discover the concepts that it was not given, and retrain."""
    if context.invoked_subcommand:
        return
    overrides: dict[str, Any] = dict(map(_parse_setting, settings or [])) | (
        {} if epochs is None else {"epochs": epochs}
    )
    taken = overrides.keys() & {"method", "max_concepts", "device", "seed", "backbone", "backend", "compile", "initial"}
    if taken:
        raise InputError(f"{min(taken)} is not set through --set. See --help.")

    from ..runs.builtin import run_task
    from ..runs.excavator import Excavator
    from .summary import print_summary

    model = Excavator(
        method, max_concepts, device, seed, backbone=backbone, backend=backend, compile=compile, **overrides
    )
    print_summary(*run_task(model, task, data, out, overwrite))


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
        app(prog_name="excavate")
    except (InputError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit:
        if not _afterwards:
            raise
    for run in _afterwards:
        run()
