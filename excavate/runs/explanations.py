"""ACE and completeness of a named model on examples from disk, from start to finish."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from excavate_cem.capture import Capture
from excavate_cem.heads import head_after, last_linear
from excavate_kernels.arrays import as_tensor

from ..data.examples import ExampleReader, joined
from ..data.identity import row_keys, text_keys
from ..data.images import image_keys
from ..data.inputs import read_features
from ..data.splits import divide, repeats
from ..encoders.texts import telling_words
from ..errors import InputError, as_input_error, note
from ..posthoc.directions import METHODS, discover_concepts, nearest_examples
from ..posthoc.extracted import ACEResult
from ..posthoc.extraction import ace
from ..posthoc.game import KINDS, split_model
from ..posthoc.gradients import class_logits
from ..posthoc.shares import completeness, concept_shap
from ..posthoc.stages import default_layers
from ..posthoc.subject import Subject, class_called, load_subject
from ..report import charts
from ..report.posthoc import exhibits
from ..report.templating import render
from .audits import as_csv, inputs_by_class
from .files import as_npy
from .progress import Progress
from .results import results_folder, write_results

_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.4, 20
_MOST_EXAMPLES = 300  # for ACE to discover on; the paper takes 50 images


def _taken(examples: Any, rows: list[int]) -> Any:
    return [examples[row] for row in rows] if isinstance(examples, list) else examples[rows]


def _keys(examples: Any) -> Tensor:
    if not isinstance(examples, list):
        return row_keys(as_tensor(examples, "The examples"))
    return image_keys(examples) if isinstance(examples[0], Path) else text_keys(examples)


def _parted(examples: Any, seed: int) -> tuple[list[int], list[int]]:
    """Rows to discover on, and rows to evaluate on if there are enough."""
    if len(examples) < _FEWEST_TO_HOLD_OUT:
        return list(range(len(examples))), []
    kept, held = divide(_keys(examples), _HELD_OUT, seed)
    return kept.tolist(), held.tolist()


def _new_among(held: Any, examples: Any) -> Any:
    """Those of the user's own examples to evaluate on that the concepts are not discovered on."""
    repeated = repeats(_keys(held), _keys(examples))
    if repeated.any():
        note(f"{int(repeated.sum()):,} of the examples to evaluate on repeat one to discover on, and are left out")
    return _taken(held, (~repeated).nonzero()[:, 0].tolist())


def run_ace(
    reader: ExampleReader,
    *,
    model: str,
    weights: Path | None,
    device: str | None,
    inputs: Path,
    random: Path | None,
    target: list[str],
    layer: str | None,
    evaluate: bool,
    evaluate_on: Path | None,
    groups: str | None,
    out: Path | None,
    overwrite: bool,
    **options: Any,
) -> tuple[Path, ACEResult]:
    start, progress = time.perf_counter(), Progress(True)
    if evaluate_on and not evaluate:
        raise InputError("--evaluate-on cannot go with --no-evaluate. Leave one out.")
    written = ["concepts.csv", "vectors.npy", "library"]
    with results_folder(out, "ace", written, [inputs, random, evaluate_on], overwrite=overwrite) as folder:
        subject = load_subject(model, weights, device or "auto")
        by_class = inputs_by_class(reader, subject, inputs, target)
        if len(by_class) > 1:
            raise InputError("ACE explains one class at a time. Name one with --target.")
        ((number, examples),) = by_class.items()
        pool, held = (reader.read(path) if path else None for path in (random, evaluate_on))
        reader.refuse_unused_options()
        if held is not None:
            held = _new_among(held, examples)
        elif evaluate:
            examples, held = (_taken(examples, rows) for rows in _parted(examples, options["seed"]))
        if len(examples) > _MOST_EXAMPLES:
            progress.console.print(f"Using {_MOST_EXAMPLES} of the {len(examples):,} examples.")
            examples = _taken(examples, np.linspace(0, len(examples) - 1, _MOST_EXAMPLES).astype(int).tolist())
        with progress.stage(f"Finding concepts in {len(examples)} examples"):
            if layer is None:
                is_fast = options["mode"] == "fast"
                (layer,) = default_layers(subject, examples[:2], options["logits"], most=1, by_place=is_fast)
            result = ace(
                *(subject.net, layer, examples, pool, number),
                groups=reader.groups(groups) if groups else None,
                column_names=reader.features,
                prepare=subject.prepare,
                **options,
            )
        if evaluate and held is not None and len(held):
            try:
                with progress.stage(f"Evaluating on {min(len(held), _MOST_EXAMPLES)} others"):
                    result.evaluate(held[:_MOST_EXAMPLES])
            except InputError as error:  # the concepts are still worth keeping
                progress.console.print(f"Not evaluated: {error}")
        page = result.page(subject.class_names.get(number, "").split(",")[0])
        frame = result.to_frame()
        files = {"concepts.csv": as_csv(frame), "vectors.npy": as_npy(result.vectors)}
        files |= {f"library/{name}": content for name, content in result.library_files().items()}
        summary = {
            "model": model,
            "device": str(result.vectors.device),
            "seconds": round(time.perf_counter() - start, 3),
        }
        summary |= {"evaluation": result.evaluation or None, "concepts": frame.to_dict("records")}
        write_results(folder, page, summary | options, files, overwrite=overwrite)
    return folder, result


class _Head(nn.Module):
    """What follows a layer, for features in the layouts of ``_features``."""

    def __init__(self, rest: nn.Module, axis: int, pick_logits: Callable[[Any, int], Tensor]) -> None:
        super().__init__()
        self.rest, self.axis, self.pick_logits = rest, axis, pick_logits

    def forward(self, features: Tensor) -> Tensor:
        return self.pick_logits(self.rest(features.movedim(1 if features.ndim > 3 else -1, self.axis)), len(features))


def _features(capture: Capture, examples: Any) -> Tensor:
    """In the layouts that ``completeness`` documents: rows, ``[N, T, D]`` or ``[N, D, H, W]``."""
    batches = [capture.read(call)[0][capture.names[0]].features_last()[0] for call in capture.calls(examples)]
    features = torch.cat(batches)
    return features.movedim(-1, 1) if features.ndim > 3 else features


def _cut_model(
    subject: Subject, layer: str | None, sample: Any, classes: list[int], **reading: Any
) -> tuple[Capture, nn.Module]:
    """What reads the features, and the head. They are checked on one batch before all examples are run."""
    capture = Capture(
        subject.net, layer or last_linear(subject.net), at_input=not layer, prepare=subject.prepare, **reading
    )
    (name,) = capture.names
    readings, logits = capture.read(next(capture.calls(sample)), whole=True)
    assert logits is not None
    class_logits(classes, logits)
    head = head_after(capture.model, capture.layers[0]) if layer else capture.layers[0].module
    if layer:
        head = _Head(head, readings[name].parts[0].feature_axis or -1, capture.logits_of)
    with split_model(_features(capture, sample), head, None) as split:
        if split.logits.shape != logits.shape or not torch.allclose(split.logits, logits.float(), 1e-2, 1e-2):
            raise InputError(f"The logits do not follow from {name!r} alone. Choose another with --layer.")
    return capture, head


def _read_vectors(path: Path) -> Tensor:
    try:
        return read_features(np.load(path), str(path))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} as an array [concepts, features]: {error}") from error


def run_completeness(
    reader: ExampleReader,
    *,
    model: str,
    weights: Path | None,
    device: str | None,
    inputs: Path,
    label: str | None,
    layer: str | None,
    vectors: Path | None,
    concepts: int | None,
    method: str | None,
    pool: str,
    logits: int | str | None,
    seed: int,
    out: Path | None,
    overwrite: bool,
) -> tuple[Path, dict[str, Any]]:
    start, progress = time.perf_counter(), Progress(True)
    if vectors and (concepts is not None or method):
        raise InputError("--vectors are scored as they are. Leave out --concepts and --method, which discover others.")
    concepts, method = 8 if concepts is None else concepts, method or METHODS[0]
    if method not in METHODS or concepts < 1:
        raise InputError(f"Expected --method among {', '.join(METHODS)}, and at least one concept.")
    with results_folder(out, "complete", ["vectors.npy"], [inputs], overwrite=overwrite) as folder, as_input_error():
        subject, given = load_subject(model, weights, device or "auto"), _read_vectors(vectors) if vectors else None
        examples, y = labelled_examples(reader, subject, inputs, label)
        reader.refuse_unused_options()
        classes = [] if y is None else np.unique(y).tolist()
        capture, head = _cut_model(subject, layer, examples[:2], classes, pool=pool, logits=logits)
        if given is not None:
            with split_model(_features(capture, examples[:2]), head, None, given.shape[1]):
                pass
        with progress.stage("Computing features"):
            features = _features(capture, examples)
        fit, held = _parted(examples, seed)
        held = held if held and given is None else list(range(len(features)))
        found = {}
        with progress.stage("Finding concepts"):
            for each in METHODS if given is None else METHODS[1:]:
                count = min(concepts if given is None else len(given), len(fit), features[0].numel())
                arguments = (features[fit], head, None if y is None else y[fit], count)
                found[each] = discover_concepts(*arguments, method=each, seed=seed).vectors
        chosen = found.pop(method) if given is None else given.to(features)
        scored = (features[held], head, None if y is None else y[held])
        with progress.stage("Scoring them"):
            kinds = KINDS if len(held) >= 30 else KINDS[:2]
            scores = {kind: asdict(completeness(*scored, chosen, kind, seed=seed)) for kind in kinds}
            shap = concept_shap(*scored, chosen, seed=seed)
            baselines = {name: completeness(*scored, each).score for name, each in found.items()}
        with split_model(features, head, None, chosen.shape[1]) as split:
            nearest, _ = nearest_examples(split.features, chosen, max(8, min(100, len(features) // 10)))

        def words(rows: list[int]) -> list[str]:
            if not isinstance(examples[0], str):
                return []
            return [sign.name for sign in telling_words(_taken(examples, rows), examples[:: 1 + len(examples) // 2000])]

        order = shap.values.argsort(descending=True).tolist()
        summary = {
            "model": model,
            "layer": layer or f"the input of {capture.names[0]}",
            "device": str(features.device),
            "seconds": round(time.perf_counter() - start, 3),
            "scored_rows": len(held),
            "completeness": scores,
            "baselines": baselines,
            "concepts": [
                {"name": f"concept {j + 1}", "share": float(shap.values[j]), "error": float(shap.errors[j])}
                | {"nearest": nearest[j][:8], "words": words(nearest[j])}
                for j in order
            ],
        }
        used = shap.by_class.abs().sum(1).nonzero()[:, 0].tolist()
        names = [subject.class_names.get(number, f"class {number}").split(",")[0] for number in used]
        page = render(
            "complete.html",
            **summary,
            nearest=[exhibits(examples, nearest[j][:8]) for j in order],
            by_class=[charts.bars(names, 100 * shap.by_class[used, j], 6) for j in order],
        )
        write_results(folder, page, summary, {"vectors.npy": as_npy(chosen)}, overwrite=overwrite)
    return folder, summary


def labelled_examples(reader: ExampleReader, subject: Subject, path: Path, label: str | None) -> tuple[Any, Any]:
    """The classes come from a table's ``label`` column or from subfolders' names. Otherwise they are not known."""
    if label:
        examples, names = reader.labelled(path, label)
        numbers = {name: class_called(name, subject.class_names) for name in dict.fromkeys(names)}
        return examples, np.array([numbers[name] for name in names])
    if not path.is_dir() or not any(each.is_dir() for each in reader.sets(path).values()):
        return reader.read(path), None
    by_class = inputs_by_class(reader, subject, path, [])
    return joined(list(by_class.values())), np.repeat(list(by_class), [len(each) for each in by_class.values()])
