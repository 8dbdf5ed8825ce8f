"""The commands that work on a saved run."""

import io
import sys
from pathlib import Path
from typing import Any

from ..data.examples import read_text
from ..errors import InputError
from ..runs.devices import choose_device
from ..runs.excavator import around, load
from ..runs.folder import FILES, read_description
from ..runs.outputs import check_destination, claim_new_folder
from ..runs.review import read_review
from ..runs.storage import read_run
from .summary import print_summary
from .terminal import printable, say, tell


def _print_csv(frame: Any) -> None:
    from ..runs.sheets import write_csv

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if not sys.stdout.isatty():
        return write_csv(frame, sys.stdout)
    text = io.StringIO()
    write_csv(frame, text)
    sys.stdout.write(printable(text.getvalue()))


def print_predictions(run: Path, table: Path, device: str | None, **options: Any) -> None:
    from ..runs.sheets import excerpt_predictions, predictions

    if "kind" in read_description(run):
        frame = excerpt_predictions(load(run, device=device or "auto"), table, **options)
    else:
        frame = predictions(read_run(run, None, choose_device(device or "auto")), table, **options)
    used = int((frame["interventions"] != "").sum())
    if used:
        tell(f"Concept cells acted as interventions in {used:,} row(s). --no-interventions ignores them.")
    _print_csv(frame)


def print_labels(run: Path, table: Path | None) -> None:
    from ..runs.sheets import labelled_table

    _print_csv(labelled_table(read_run(run, None, choose_device("auto"), heads_only=True), table))


def review_run(
    run: Path,
    file: Path | None,
    words: Path | None,
    namer: str | None,
    out: Path | None,
    overwrite: bool,
    device: str | None,
) -> None:
    if namer and not words:
        raise InputError("--suggest-with names the model for --suggest WORDS. Pass that too.")
    fitted = read_run(run, None, choose_device(device or "auto"), heads_only=True)
    out = out or (run if overwrite else None)
    if out:
        check_destination(out, FILES, overwrite)
    model = around(fitted)
    if file or not words:
        model = model.review(**read_review(file or run / "review.json", fitted))
    if words:
        for name, suggestion in model.suggest_names(read_text(words).splitlines(), namer).items():
            say(f"{name}: suggested name {suggestion!r}")
    here = run.resolve()
    folder = out or claim_new_folder(here.with_name(f"{here.name}-reviewed"))
    print_summary(model.save(folder, overwrite=overwrite), model.metrics_)
