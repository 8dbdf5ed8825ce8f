"""TCAV and audits of a named model on examples from disk, from start to finish."""

import io
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.examples import ExampleReader, read_text, with_hierarchy
from ..errors import InputError
from ..posthoc.expectations import Audit, audit
from ..posthoc.samples import Population
from ..posthoc.stages import default_layers
from ..posthoc.subject import Subject, class_called, load_subject
from ..report.posthoc import exhibit, exhibits, render_tcav
from .progress import Progress
from .results import results_folder, write_results
from .sheets import write_csv

_SORTED, _MOST_SORTED = 4, 200


def inputs_by_class(reader: ExampleReader, subject: Subject, path: Path, targets: list[str]) -> dict[int, Any]:
    """With ``targets``, all of ``path`` for each, unless it has a set for each. Otherwise one set for each class."""
    sets = reader.sets(path) if path.is_dir() else {}
    wanted = [class_called(name, subject.class_names) for name in targets]
    try:
        named = {class_called(name, subject.class_names): own for name, own in sets.items()}
    except InputError:
        if not wanted:
            raise
        named = {}
    if wanted and not named.keys() >= set(wanted):
        return dict.fromkeys(wanted, reader.read(path))
    if not named and list(subject.class_names) == [1]:  # one output, as a regressor has
        return {1: reader.read(path)}
    if not named:
        raise InputError(f"Say which class {path} shows with --target, or give it one subfolder for each class.")
    return {number: reader.read(named[number]) for number in wanted or named}


def as_csv(frame: Any) -> bytes:
    text = io.StringIO()
    write_csv(frame, text)
    return text.getvalue().encode(errors="replace")


def _extras(result: Audit, inputs: dict[int, Any], *, dream: bool) -> dict[str, dict[str, Any]]:
    """For the report: the inputs sorted by each CAV, and its DeepDream."""
    scan, share = result.scan, max(1, _MOST_SORTED // len(inputs))
    shown = [each for examples in inputs.values() if isinstance(examples, list) for each in examples[:share]]
    extras: dict[str, dict[str, Any]] = {name: {} for name in scan.concepts}
    if shown:
        for name, order in zip(extras, scan.similarities(shown).argsort(0, descending=True).T.tolist(), strict=True):
            extras[name]["Inputs most like it"] = exhibits(shown, order[:_SORTED])
            extras[name]["Inputs least like it"] = exhibits(shown, order[-_SORTED:])
    for name in extras if dream else ():
        extras[name]["DeepDream"] = {0: picture} if (picture := exhibit(scan.dream(name))) else {}
    return extras


def run_scan(
    command: str,
    reader: ExampleReader,
    *,
    model: str,
    weights: Path | None,
    device: str | None,
    concepts: Path,
    concept_columns: list[str],
    hierarchy: Path | None,
    random: Path | None,
    inputs: Path,
    target: list[str],
    layers: list[str],
    expect: Path | None,
    dream: bool,
    out: Path | None,
    overwrite: bool,
    **options: Any,
) -> tuple[Path, Audit]:
    start = time.perf_counter()
    if concepts.is_file() != bool(concept_columns):
        raise InputError(f"--concepts takes a folder of sets, or a table with --concept-columns; got {concepts}.")
    with results_folder(out, command, ["tcav.csv"], [concepts, random, inputs], overwrite=overwrite) as folder:
        pool: Any = None
        if concept_columns:
            library, rows = reader.labelled_library(concepts, concept_columns, hierarchy)
            pool = Population(rows)
        else:
            library = reader.library(concepts)
            library = with_hierarchy(library, hierarchy) if hierarchy else library
        pool, lines = reader.read(random) if random else pool, read_text(expect) if expect else ()
        subject = load_subject(model, weights, device or "auto")
        by_class = inputs_by_class(reader, subject, inputs, target)
        reader.refuse_unused_options()
        names = layers or default_layers(subject, next(iter(by_class.values()))[:2], options["logits"])
        with Progress(True).stage(f"Testing {len(library)} concepts"):
            result = audit(
                *(subject.net, names, library, pool, by_class),
                expect=lines,
                class_names=subject.class_names,
                prepare=subject.prepare,
                **options,
            )
        extras = _extras(result, by_class, dream=dream)
        page = render_tcav(result.scan, result.class_names, verdicts=result.verdicts, extras=extras)
        summary = {
            "model": model,
            "device": str(next(iter(result.scan.cavs.values())).device),
            "seconds": round(time.perf_counter() - start, 3),
            "outcome": result.outcome if result.verdicts else None,
            "expectations": [
                {"text": each.expectation.text, "outcome": each.outcome, "doubt": each.doubt}
                for each in result.verdicts
            ],
            "findings": [asdict(each) for each in result.scan.findings],
        }
        write_results(
            folder, page, summary | options, {"tcav.csv": as_csv(result.scan.to_frame())}, overwrite=overwrite
        )
    return folder, result
