"""The public model."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from excavate_cem import CEM, CEMOutput, run_cem
from excavate_kernels import select_backend, use_backend
from excavate_kernels.arrays import like

from ..data.inputs import Classes, column_names, read_features, read_states, unpack
from ..discovery.settings import PaperSettings, SplitSettings, checked_limit, configured
from ..errors import InputError, as_input_error
from ..evaluation.bank import Bank
from ..evaluation.metrics import blank_metrics, evaluate
from ..report.page import render_report
from ..seeding import checked_seed, seeded
from .devices import choose_device
from .fitted import Concept, Fitted, summarise
from .folder import read_run, write_run
from .preparation import checked_initial, default_backbone, read_like, takes_integers, training_data
from .progress import Progress
from .stages import excavate_as_published, excavate_by_splitting
from .training import PAPER_TRAINING, Training, TrainingSettings, fill_slots

_DEFAULTS = {"split": (SplitSettings(), TrainingSettings()), "paper": (PaperSettings(), PAPER_TRAINING)}


class Excavator:
    """Trains a Concept Embedding Model, finds the concepts that it was not given, and retrains with them.

    Args:
        method: ``"split"``, or ``"paper"`` for the algorithm of Hill, Espinosa Zarlenga and Jamnik (2024).
        max_concepts: Discover at most this many. By default all that are found, or 10 for ``"paper"``.
        device: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
        seed: The same seed gives the same result on the same CPU with the same number of threads.
        backbone: ``"mlp"``, ``"cnn"``, ``"paper-cnn"``, or a module that gives ``[N, features]`` (it
            is copied, not changed). By default it follows the shape of ``X``.
        initial: A trained CEM to excavate, in place of the first training.
        backend: Force the kernels onto ``"native"``, ``"triton"``, ``"cuml"`` or ``"torch"``.
        compile: Force ``torch.compile`` on or off. By default it is on for long runs on CUDA.
        progress: Show progress bars on standard error.
        settings: Any field of the method's settings or of its training, such as ``epochs=5``.
    """

    def __init__(
        self,
        method: str = "split",
        max_concepts: int | None = None,
        device: str | torch.device = "auto",
        seed: int = 0,
        *,
        backbone: str | nn.Module | None = None,
        initial: CEM | None = None,
        backend: str | None = None,
        compile: bool | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if method not in _DEFAULTS:
            raise InputError(f"Unknown method {method!r}. Choose {' or '.join(_DEFAULTS)}.")
        if not isinstance(backbone, str | nn.Module | None):
            raise InputError(f"backbone must be a name or an nn.Module, got {type(backbone).__name__}.")
        if not isinstance(initial, CEM | None):
            raise InputError(f"initial must be an excavate_cem.CEM, got {type(initial).__name__}.")
        if initial is not None and backbone is not None:
            raise InputError("Pass initial or backbone, not both: the initial model brings its own backbone.")
        self.method, self.max_concepts, self.seed = method, checked_limit(max_concepts), checked_seed(seed)
        self.backbone, self.initial, self.backend = backbone, initial, backend
        self.compile, self.progress = compile, progress
        self.discovery_settings, self.training_settings = configured(_DEFAULTS[method], settings)
        with as_input_error(), use_backend(backend):
            self.device = choose_device(device)
            self.backend_name = select_backend(self.device, single=method == "paper").name
        self._result: Fitted | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        concepts: Any = None,
        *,
        concept_names: Sequence[str] | None = None,
        validation: Any = None,
    ) -> Excavator:
        """Excavate.

        Args:
            X: ``[N, D]``, images ``[N, channels, H, W]``, or a Dataset of ``x``, ``(x, y)`` or ``(x, y, concepts)``.
            y: Class labels, numbers or text.
            concepts: ``[N, C]`` of 1, 0, or NaN for unknown.
            validation: ``(X, y)`` or ``(X, y, concepts)`` of rows that are never trained on. They confirm
                what ``"split"`` finds and stop ``"paper"`` early. By default some of ``X`` is held out.
        """
        start = time.perf_counter()
        X, y, concepts = unpack(X, y, concepts)
        backbone = self.backbone if self.initial is None else self.initial.backbone
        x = read_features(X, keep_integers=takes_integers(backbone))
        backbone = default_backbone(x, self.method) if backbone is None else backbone
        classes = Classes.of(y, len(x))
        states = read_states(concepts, "concepts", len(x), self.initial.n_concepts if self.initial else None)
        names = column_names(concepts, concept_names, states.shape[1], "concept")
        if self.method == "paper" and not names:
            raise InputError("The paper's method splits provided concepts. Pass some, or use method='split'.")

        progress = Progress(self.progress)
        with seeded(self.seed, self.device), use_backend(self.backend):
            data = training_data(x, classes.encode(y, len(x)), states, classes, validation, backbone, self.device)
            initial = checked_initial(self.initial, data) if self.initial else None
            if self.method == "paper" and initial is not None:
                # The paper retrains from scratch, which only a built-in backbone can be made to do.
                backbone = getattr(backbone, "builtin_name", backbone)
            progress.console.print(f"Excavating on {self.device}, with the {self.backend_name} back end")
            training = Training(data, backbone, self.training_settings, self.compile, progress)
            excavate = excavate_as_published if self.method == "paper" else excavate_by_splitting
            result = excavate(training, self.discovery_settings, self.max_concepts, initial)
        record = {
            "method": self.method,
            "seed": self.seed,
            "backend": self.backend_name,
            "device": str(self.device),
            "max_concepts": self.max_concepts,
            "settings": asdict(self.discovery_settings) | asdict(self.training_settings),
            "duplicates_rejected": result.rejected,
            "stages": [{"stage": title, "seconds": round(seconds, 3)} for title, seconds in progress.stages],
        }
        self._result = summarise(result, data.x[: len(x)], classes, names, record)
        record["seconds"] = round(time.perf_counter() - start, 3)
        return self

    @property
    def _fitted(self) -> Fitted:
        if self._result is None:
            raise InputError("This Excavator has not been fitted. Call fit first, or use excavate.load.")
        return self._result

    @property
    def concepts_(self) -> list[Concept]:
        """One entry for each column of ``predict_concepts``: the provided concepts, then the discovered."""
        return self._fitted.concepts

    @property
    def labels_(self) -> np.ndarray:
        """The discovered labels of the training rows, ``[N, discovered]``: 1, 0, or NaN for unsure."""
        return self._fitted.labels.numpy()

    @property
    def classes_(self) -> np.ndarray:
        return self._fitted.classes.values

    @property
    def model_(self) -> CEM:
        """The final model, a plain ``nn.Module``."""
        return self._fitted.final

    def _read(self, X: Any) -> Tensor:
        return read_like(X, self._fitted.feature_means.shape, self.model_.backbone)

    def _run(self, X: Any, interventions: Any = None) -> CEMOutput:
        x = self._read(unpack(X)[0])
        states = read_states(interventions, "interventions", len(x), len(self.concepts_))
        return run_cem(self.model_, x, fill_slots(states, self.model_))

    def predict(self, X: Any, interventions: Any = None) -> Any:
        """Class labels, of the same kind as ``y`` was.

        Args:
            interventions: Shaped like ``predict_concepts(X)``: 1 or 0 sets a concept, NaN leaves it alone.
        """
        device = X.device if isinstance(X, Tensor) else torch.device("cpu")
        return self._fitted.classes.decode(self._run(X, interventions).task_logits.argmax(1), device)

    def predict_proba(self, X: Any, interventions: Any = None) -> Any:
        """Class probabilities ``[N, classes]``, in the order of ``classes_``."""
        return like(self._run(X, interventions).task_logits.softmax(1), X)

    def predict_concepts(self, X: Any) -> Any:
        """Concept probabilities ``[N, provided + discovered]``."""
        return like(self._run(X).concept_logits[:, : len(self.concepts_)].sigmoid(), X)

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        concepts: Any = None,
        bank: Any = None,
        *,
        bank_names: Sequence[str] | None = None,
        train_bank: Any = None,
    ) -> dict[str, Any]:
        """Score the model on test rows. The result is what ``save`` writes as ``metrics.json``.

        Args:
            concepts: The provided concepts' true values on these rows.
            bank: ``[N, B]``: the true values of concepts that discovery might have found.
            train_bank: The same columns on the training rows. With it, matches are chosen there, not on ``X``.
        """
        fitted = self._fitted
        X, y, concepts = unpack(X, y, concepts)
        x = self._read(X)
        truth = read_states(concepts, "concepts", len(x), fitted.n_provided)
        known = None
        if bank is not None:
            values = read_states(bank, "bank", len(x))
            names = column_names(bank, bank_names, values.shape[1], "bank")
            on_train = (
                None if train_bank is None else read_states(train_bank, "train_bank", len(fitted.labels), len(names))
            )
            known = Bank(names, values, on_train)
        with use_backend(self.backend):
            fitted.metrics = evaluate(fitted, x, fitted.classes.encode(y, len(x)), truth, known)
        return fitted.metrics

    def report(self, path: str | Path) -> Path:
        """Write one offline HTML page: each concept's prototypes, and the last evaluation if there was one."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render_report(self._fitted), encoding="utf-8")
        return path

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a run folder that ``excavate.load`` opens. It holds the prototypes' inputs, but no other rows."""
        fitted = self._fitted
        write_run(
            Path(folder), fitted, fitted.metrics or blank_metrics(fitted), render_report(fitted), overwrite=overwrite
        )
        return Path(folder)


def load(folder: str | Path, backbone: nn.Module | None = None, *, device: str | torch.device = "auto") -> Excavator:
    """Open a run folder. If the run used your own backbone, pass a module of the same architecture."""
    target = choose_device(device)
    fitted = read_run(Path(folder), backbone, target)
    record = fitted.record
    model = Excavator(
        record["method"],
        record["max_concepts"],
        target,
        record["seed"],
        backbone=getattr(fitted.final.backbone, "builtin_name", backbone),
        **record["settings"],
    )
    model._result = fitted
    return model
