"""The run folder: JSON and safetensors, and no pickles."""

import copy
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from excavate_cem import CEM, build_backbone

from ..data.inputs import Classes
from ..errors import InputError
from .fitted import Concept, Fitted

FORMAT_VERSION = 1
FILES = ("model.safetensors", "labels.safetensors", "metrics.json", "report.html", "run.json")
_MODELS = ("initial", "final")
_EXAMPLES = ("examples", "feature_means", "feature_spreads")
_SIZES = ("latent_size", "n_concepts", "n_classes", "embedding_size")


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that cannot be written to, or whose earlier run would be lost."""
    present = [name for name in FILES if (folder / name).exists()]
    if present and not overwrite:
        raise InputError(
            f"{folder} already holds a run ({present[0]}). Choose another folder, or replace it with "
            "--overwrite (overwrite=True in Python)."
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"Cannot write to {existing}: {error.strerror}. Choose another folder.") from error


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def _as_safetensors(tensors: dict[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses shared and strided memory.
    layout = torch.contiguous_format
    return safetensors.torch.save({name: t.to("cpu", copy=True, memory_format=layout) for name, t in tensors.items()})


def write_run(folder: Path, fitted: Fitted, metrics: dict[str, Any], report: str, *, overwrite: bool) -> None:
    """Write every file in full before any takes its place, so that a failure spoils no earlier run."""
    check_destination(folder, overwrite)
    models = {part: getattr(fitted, part) for part in _MODELS}
    description = {
        "format_version": FORMAT_VERSION,
        "record": fitted.record,
        "evaluated": fitted.metrics is not None,
        "classes": {
            "values": fitted.classes.values.tolist(),
            "dtype": fitted.classes.values.dtype.str,
            "as_tensors": fitted.classes.as_tensors,
        },
        "models": {
            part: {"backbone": getattr(model.backbone, "builtin_name", None)}
            | {size: getattr(model, size) for size in _SIZES}
            for part, model in models.items()
        },
        "concepts": [asdict(concept) for concept in fitted.concepts],
    }
    weights = {f"{part}.{name}": t for part, model in models.items() for name, t in model.state_dict().items()}
    rows = {name: getattr(fitted, name) for name in ("labels", "predictions", *_EXAMPLES)}
    contents = (
        _as_safetensors(weights),
        _as_safetensors(rows),
        _as_json(metrics),
        report.encode(),
        _as_json(description),
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            for name, content in zip(FILES, contents, strict=True):
                with Path(staging, name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            for name in FILES:
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot write the run to {folder}: {error.strerror}.") from error


def read_run(folder: Path, backbone: nn.Module | None, device: torch.device) -> Fitted:
    if not (folder / "run.json").is_file():
        raise InputError(f"{folder} is not a run folder: it has no run.json.")
    file = "run.json"
    try:
        description = json.loads((folder / file).read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {description['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade concept-excavate."
            )
        kinds = description["classes"]
        classes = Classes(np.array(kinds["values"], kinds["dtype"]), kinds["as_tensors"])
        concepts = [Concept(**concept) for concept in description["concepts"]]
        record, sizes, evaluated = description["record"], description["models"], description["evaluated"]
        file = "metrics.json"
        metrics = json.loads((folder / file).read_bytes()) if evaluated else None
        file = "labels.safetensors"
        rows = safetensors.torch.load((folder / file).read_bytes())
        file = "model.safetensors"
        weights = safetensors.torch.load((folder / file).read_bytes())
        shape = rows["feature_means"].shape
        initial, final = (_rebuild(part, sizes[part], weights, shape, backbone).to(device) for part in _MODELS)
        return Fitted(initial, final, classes, concepts, **rows, record=record, metrics=metrics)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder / file} is missing or damaged: {error}") from error


def _rebuild(
    part: str, sizes: dict[str, Any], weights: dict[str, Tensor], shape: torch.Size, own: nn.Module | None
) -> CEM:
    if sizes["backbone"] is None and own is None:
        raise InputError(
            "This run used your own backbone. Pass one of the same architecture: load(folder, backbone=net)."
        )
    with torch.random.fork_rng([]):  # new layers draw first weights
        backbone = build_backbone(sizes["backbone"], shape) if sizes["backbone"] else copy.deepcopy(own)
        assert backbone is not None
        model = CEM(backbone, **{size: sizes[size] for size in _SIZES})
    try:
        model.load_state_dict({name.split(".", 1)[1]: t for name, t in weights.items() if name.startswith(f"{part}.")})
    except RuntimeError as error:
        raise InputError(f"The saved weights do not fit the backbone: {error}") from error
    return model.eval()
