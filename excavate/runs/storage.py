"""A fitted excavation as JSON and safetensors, and back. There are no pickles."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from excavate_cem import CEM, Layout

from ..data.inputs import Classes
from ..data.splits import Seen
from ..encoders.base import Sign
from ..encoders.choice import named_backbone, restore_encoder
from ..errors import InputError
from ..evaluation.bank import Bank
from .files import as_json, as_safetensors
from .fitted import Concept, Fitted, Rows, Test, View, Whole
from .folder import DESCRIPTION, SETTINGS, damaged, read_checked, read_description, read_json, write_folder
from .options import as_toml

_MODELS = ("initial", "final")
_SIZES = ("latent_size", "n_concepts", "n_classes", "embedding_size")


def _under(prefix: str, tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": t for name, t in tensors.items() if isinstance(t, Tensor)}


def _from(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}


def read_seen(rows: dict[str, Tensor]) -> Seen | None:
    return Seen(**_from("seen", rows)) if "seen.first" in rows else None


def write_run(folder: Path, fitted: Fitted, metrics: dict[str, Any], report: str, *, overwrite: bool) -> None:
    models, test, record = {part: getattr(fitted, part) for part in _MODELS}, fitted.test, fitted.record
    description = {
        "record": record,
        "classes": fitted.classes.describe(),
        "encoder": {"kind": type(fitted.encoder).__name__, "arguments": fitted.encoder.describe()},
        "input_shape": fitted.input_shape,
        "models": {
            part: {"backbone": getattr(model.backbone, "builtin_name", None), "layout": asdict(model.layout)}
            | {size: getattr(model, size) for size in _SIZES}
            for part, model in models.items()
        },
        "concepts": [asdict(concept) for concept in fitted.concepts],
        "views": len(fitted.views),
        "test": test
        and {"initial_accuracy": test.initial_accuracy, "bank": test.bank and test.bank.names, "notes": test.notes},
        "exhibits": fitted.exhibits,
        "explained": fitted.explained,
    }
    weights = _under("encoder", fitted.encoder.weights())
    for part, model in models.items():
        weights |= _under(part, model.state_dict())
    rows = {"labels": fitted.all_labels, "validation.latent": fitted.validation_latent}
    rows |= {"train.sample": fitted.whole.sample} if fitted.whole else {}
    rows |= _under("train", vars(fitted.train) | {"states": fitted.train.states[:, : fitted.n_provided]})
    for number, view in enumerate(fitted.views):
        rows |= _under(f"view.{number}", vars(view))
    if test:
        rows |= _under("test", vars(test.rows)) | _under("bank", vars(test.bank) if test.bank else {})
        rows |= {"scored": test.scored, "test keys": test.keys}
    rows |= _under("seen", vars(fitted.seen) if fitted.seen else {})
    options = record.get("options") or {key: record[key] for key in ("method", "seed", "max_concepts")}
    files = {
        "model.safetensors": as_safetensors(weights),
        "labels.safetensors": as_safetensors(rows),
        "metrics.json": as_json(metrics),
        "report.html": report.encode(errors="replace"),
        SETTINGS: as_toml(options | {"settings": record["settings"]}),
    }
    write_folder(folder, description, files, overwrite=overwrite)


def read_run(folder: Path, backbone: nn.Module | None, device: torch.device, *, heads_only: bool = False) -> Fitted:
    """With ``heads_only``, a backbone of the user's own is not needed: its weights are carried along unused."""
    description = read_description(folder)
    if "kind" in description:
        raise InputError(f"{folder} holds an EDUCE model, and this is for excavations. predict takes both.")
    try:
        rows, weights = (
            safetensors.torch.load(read_checked(folder, f"{name}.safetensors", description))
            for name in ("labels", "model")
        )
        kinds, encoder, shape = description["classes"], description["encoder"], description["input_shape"]
        initial, final = (
            _rebuild(description["models"][part], _from(part, weights), shape, backbone, heads_only).to(device)
            for part in _MODELS
        )
        train = _from("train", rows)
        whole = Whole(train.pop("sample"), rows["labels"]) if "sample" in train else None
        train["states"] = torch.cat([train["states"], rows["labels"][whole.sample if whole else slice(None)]], 1)
        fitted = Fitted(
            initial,
            final,
            restore_encoder(encoder["kind"], encoder["arguments"], _from("encoder", weights), device),
            shape,
            Classes.described(kinds),
            [Concept(**each | {"signs": [Sign(**sign) for sign in each["signs"]]}) for each in description["concepts"]],
            Rows(**train),
            rows["validation.latent"],
            [View(**_from(f"view.{number}", rows)) for number in range(description["views"])],
            {int(row): exhibit for row, exhibit in description["exhibits"].items()},
            description["record"],
            {int(row): exhibit for row, exhibit in description["explained"].items()},
            whole=whole,
            seen=read_seen(rows),
        )
        if test := description["test"]:
            bank = None if test["bank"] is None else Bank(test["bank"], rows["bank.test"], rows.get("bank.train"))
            count = len(rows["test.y"])
            scored, keys = (
                rows.get("scored", torch.ones(count, dtype=torch.bool)),
                rows.get("test keys", torch.arange(count)),
            )
            tested = Rows(**_from("test", rows))
            fitted.test = Test(tested, bank, test["initial_accuracy"], scored, keys, test.get("notes", []))
            fitted.metrics = read_json(folder, "metrics.json")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(folder / DESCRIPTION, repr(error)) from error
    return fitted


def _holding(weights: dict[str, Tensor]) -> nn.Module:
    """A module that only has this state dict."""
    root = nn.Module()
    for name, tensor in weights.items():
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if part not in dict(module.named_children()):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        module.register_buffer(leaf, tensor)
    return root


def _rebuild(
    sizes: dict[str, Any], weights: dict[str, Tensor], shape: list[int], own: nn.Module | None, heads_only: bool
) -> CEM:
    with torch.random.fork_rng([]):  # new layers draw first weights
        if sizes["backbone"]:
            backbone = named_backbone(sizes["backbone"], shape, outputs=sizes["latent_size"])
        elif own is not None or heads_only:
            backbone = _holding(_from("backbone", weights)) if own is None else copy.deepcopy(own)
        else:
            raise InputError(
                "This run used your own backbone. Pass one of the same architecture: load(folder, backbone=net)."
            )
        layout = Layout(**sizes["layout"] | {"hidden": tuple(sizes["layout"]["hidden"])})
        model = CEM(backbone, **{size: sizes[size] for size in _SIZES}, layout=layout)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"The saved weights do not fit the backbone: {error}") from error
    return model.eval()
