"""The public model."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from excavate_cem import CEM, CEMOutput, require_compiler, run_cem
from excavate_kernels import select_backend, use_backend
from excavate_kernels.arrays import like
from excavate_kernels.shards import ALONE, Shards

from ..data.inputs import Classes, unpack
from ..data.task import Task
from ..discovery.settings import PaperSettings, SplitSettings, checked_limit, configured
from ..encoders.choice import choose_encoder
from ..encoders.pretrained import Pretrained
from ..errors import InputError, as_input_error, memory_advice, note
from ..evaluation.bank import read_bank
from ..evaluation.effects import contributions
from ..evaluation.fairness import fair_rows
from ..evaluation.metrics import blank_metrics, evaluate
from ..evaluation.scores import share_right
from ..report.page import render_report
from ..seeding import checked_seed, seeded
from .devices import choose_device
from .files import write_whole
from .fitted import Concept, Fitted, Rows, Test
from .folder import read_description
from .initial import check_sizes, open_initial, placed_initial
from .journal import Journal, digest
from .preparation import Labelled, divided, fine_tune, read_validation, seen_after, training_data
from .processes import from_all
from .progress import Progress
from .provided import provided_concepts, states_by_name
from .review import reviewed
from .stages import Excavation, excavate_as_published, excavate_by_splitting
from .storage import read_run, write_run
from .streaming import extend, sample_of
from .summary import explained_rows, summarise
from .training import PAPER_TRAINING, Training, TrainingSettings, fill_slots

_METHODS = {"split": SplitSettings(), "paper": PaperSettings()}
_SCHEDULES = {"quick": TrainingSettings(), "paper": PAPER_TRAINING}


_LESS_MEMORY = (
    "Lower the batch size (--set batch_size=32, or batch_size= in Python), choose a smaller backbone, or use the CPU."
)


def schedule_of(method: str, schedule: str | None) -> str:
    return schedule or ("paper" if method == "paper" else "quick")


class Excavator:
    """Trains a Concept Embedding Model, finds the concepts that it was not given, and retrains with them.

    Args:
        method: ``"split"``, or ``"paper"`` for the algorithm of Hill, Espinosa Zarlenga and Jamnik (2024).
        max_concepts: Discover at most this many. By default all that are found, or 10 for ``"paper"``.
        device: ``"auto"``, ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
        seed: The same seed gives the same result on the same CPU with the same number of threads.
        backbone: ``"mlp"``, ``"cnn"``, ``"paper-cnn"``, the name of a timm model or a Hugging Face text
            encoder, or a module that gives ``[N, features]`` (it is copied, not changed). By default it follows ``X``.
        schedule: How each model is trained: ``"quick"`` or ``"paper"``. By default it follows the method.
        fine_tune: Train a pretrained backbone before its features are taken. Otherwise it is frozen.
        initial: A trained CEM to excavate, in place of the first training: a ``CEM``, a run folder, or a
            checkpoint that ``excavate_cem.import_cem`` reads.
        backend: Force the kernels onto ``"native"``, ``"triton"``, ``"cuml"`` or ``"torch"``.
        compile: Force ``torch.compile`` on or off. By default it is on for long runs on CUDA.
        progress: Show progress bars on standard error.
        distributed: Share ``fit`` among the processes of ``torch.distributed``, which all make the same call.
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
        schedule: str | None = None,
        fine_tune: bool = False,
        initial: CEM | str | Path | None = None,
        backend: str | None = None,
        compile: bool | None = None,
        progress: bool = True,
        distributed: bool = False,
        **settings: Any,
    ) -> None:
        if method not in _METHODS:
            raise InputError(f"Unknown method {method!r}. Choose {' or '.join(_METHODS)}.")
        self.schedule = schedule_of(method, schedule)
        if self.schedule not in _SCHEDULES:
            raise InputError(f"Unknown schedule {schedule!r}. Choose {' or '.join(_SCHEDULES)}.")
        if not isinstance(backbone, str | nn.Module | None):
            raise InputError(f"backbone must be a name or an nn.Module, got {type(backbone).__name__}.")
        if not isinstance(initial, CEM | str | Path | None):
            raise InputError(f"initial must be an excavate_cem.CEM or a path, got {type(initial).__name__}.")
        if initial is not None and backbone is not None:
            raise InputError("Pass initial or backbone, not both: the initial model brings its own backbone.")
        self.method, self.max_concepts, self.seed = method, checked_limit(max_concepts), checked_seed(seed)
        self.backbone, self.initial, self.backend = backbone, initial, backend
        self.fine_tune, self.compile, self.progress = fine_tune, compile, progress
        self.discovery_settings, self.training_settings = configured(
            (_METHODS[method], _SCHEDULES[self.schedule]), settings
        )
        if self.training_settings.fine_tuning_epochs != TrainingSettings.fine_tuning_epochs and not fine_tune:
            raise InputError(
                "fine_tuning_epochs applies with --fine-tune (fine_tune=True). Pass that, or leave it out."
            )
        with as_input_error(), use_backend(backend):
            self.shards = Shards.of_world() if distributed else ALONE
            self.device = choose_device(device, distributed=distributed)
            if compile:
                require_compiler(self.device)
            self.backend_name = select_backend(self.device, single=method == "paper" and not distributed).name
        self._result: Fitted | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        concepts: Any = None,
        *,
        concept_names: Sequence[str] | None = None,
        validation: Any = None,
        held_out: Any = None,
        groups: Any = None,
        checkpoints: str | Path | None = None,
    ) -> Excavator:
        """Excavate.

        Args:
            X: ``[N, D]``, images ``[N, channels, H, W]``, a data frame, a list of texts or of image paths,
                or a Dataset of ``x``, ``(x, y)`` or ``(x, y, concepts)``.
            y: Class labels, numbers or text.
            concepts: ``[N, C]`` of 1, 0, or NaN for unknown.
            validation: ``(X, y)`` or ``(X, y, concepts)`` of rows that are never trained on. They confirm
                what ``"split"`` finds and stop ``"paper"`` early. By default some of ``X`` is held out.
            held_out: Marks ``[N]`` which rows of ``X`` those are.
            groups: ``[N]``: rows that share a value, such as a patient's, are held out together, as equal rows are.
            checkpoints: A folder that keeps each finished stage. The same call then goes on from there.
        """
        holding = {"validation": validation, "held_out": held_out, "groups": groups}
        return self._fit(X, y, concepts, concept_names, checkpoints, None, {}, **holding)

    def _fit(
        self,
        X: Any,
        y: Any,
        concepts: Any,
        concept_names: Sequence[str] | None,
        checkpoints: str | Path | None,
        meanings: dict[str, Any] | None,
        about: dict[str, Any],
        *,
        validation: Any,
        held_out: Any,
        groups: Any,
    ) -> Excavator:
        """``meanings`` are those of a table's columns, and ``about`` is added to the record."""
        start = time.perf_counter()
        X, y, concepts = unpack(X, y, concepts)
        earlier = None if self.initial is None else open_initial(self.initial, self.device)
        initial, encoder, seen = (earlier.model, earlier.encoder, earlier.seen) if earlier else (None, None, None)
        backbone = self.backbone if initial is None else initial.backbone
        if encoder is None:
            encoder, backbone = choose_encoder(X, backbone, self.schedule, self.device, meanings)
        assert backbone is not None
        if self.fine_tune and (initial is not None or not isinstance(encoder, Pretrained)):
            raise InputError("fine_tune applies to a timm or Hugging Face backbone. All others are always trained.")
        rows = encoder.read(X, "X")
        classes = Classes.of(y, len(rows))
        states, names, renamed = provided_concepts(concepts, concept_names, len(rows), earlier)
        if self.method == "paper" and not names:
            raise InputError("The paper's method splits provided concepts. Pass some, or use method='split'.")

        record = {
            "method": self.method,
            "seed": self.seed,
            "backend": self.backend_name,
            "device": str(self.device),
            "max_concepts": self.max_concepts,
            "fine_tune": self.fine_tune,
            "settings": asdict(self.discovery_settings) | asdict(self.training_settings),
        }
        progress, codes = Progress(self.progress and self.shards.rank == 0), classes.encode(y, len(rows))
        with seeded(self.seed, self.device), use_backend(self.backend), memory_advice(_LESS_MEMORY):
            streams = self.method == "split" and not encoder.slow and not isinstance(rows, list)
            sample = sample_of(rows) if streams else None
            own = Labelled(rows, codes, states, encoder.keys(rows))
            if validation is not None:
                validation = read_validation(encoder, validation, classes, partial(states_by_name, names, renamed))
            holding = {"validation": validation, "held_out": held_out, "groups": groups}
            given = divided(own, len(classes.values), self.seed, sample=sample, earlier=seen, **holding)
            if earlier is not None:
                check_sizes(earlier.model, given)
            if earlier is not None and earlier.imported:  # it may have seen every row but the validation rows
                given = replace(given, unseen=given.unseen & (validation is not None))
            job = {}
            if checkpoints is not None or self.shards.size > 1:
                source = initial or backbone
                weights = source.state_dict().values() if isinstance(source, nn.Module) else [source]
                job = {
                    "data": digest(encoder.identity(given.rows), given.y, given.concepts, given.held_out, given.groups),
                    "settings": digest(record, encoder.describe() if encoder.slow else None, *weights),
                }
            if any(each["data"] != job["data"] for each in from_all(self.shards, job) if each):
                raise InputError("The processes were given different data. Each needs all of the same rows.")
            folder = Path(checkpoints) if checkpoints is not None else None
            journal = Journal(progress, self.device, folder, job, self.shards)
            progress.console.print(f"Excavating on {self.device}, with the {self.backend_name} back end")
            if self.fine_tune and isinstance(encoder, Pretrained):
                fine_tune(encoder, given, self.training_settings.fine_tuning_epochs, journal)
            data = training_data(encoder, given, journal)
            initial = None if earlier is None else placed_initial(earlier, data, names)
            if self.method == "paper" and initial is not None:
                # The paper retrains from scratch, which only a built-in backbone can be made to do.
                backbone = getattr(backbone, "builtin_name", backbone)
            training = Training(data, backbone, self.training_settings, self.compile, journal)
            result = self._excavate(training, initial)
            whole = None if sample is None else extend(training, result, sample, rows, codes, states)
            record |= about | {"imported": bool(earlier and earlier.imported), "renamed_columns": renamed}
            fitted = summarise(result, encoder, given.rows, data, classes, names, record)
            seen = seen_after(given, own.keys, seen, is_initial_given=earlier is not None)
            self._result = replace(fitted, whole=whole, seen=seen)
        record |= {
            "processes": self.shards.size,
            "provided_sizes": (states == 1).sum(0).tolist(),
            "duplicates_rejected": result.rejected,
            "why_none": "None were asked for." if self.max_concepts == 0 else result.why_none,
            "stages": [{"stage": title, "seconds": round(seconds, 3)} for title, seconds in progress.stages],
            "seconds": round(time.perf_counter() - start + journal.earlier_seconds, 3),
        }
        return self

    def _excavate(self, training: Training, initial: CEM | None) -> Excavation:
        excavate = excavate_as_published if self.method == "paper" else excavate_by_splitting
        return excavate(training, self.discovery_settings, self.max_concepts, initial)

    def fit_task(self, task: Task, checkpoints: Path | None = None, /, **record: Any) -> dict[str, Any]:
        """Fit on a task's training rows, and return the evaluation on its test rows."""
        train, held, test = task.train, task.validation, task.test
        about = record | {"source": task.source, "notes": task.notes}
        holding = {
            "validation": held and (held.x, held.y, held.concepts),
            "held_out": task.held_out,
            "groups": task.groups,
        }
        self._fit(train.x, train.y, train.concepts, task.concept_names, checkpoints, task.meanings, about, **holding)
        if self.shards.rank:
            return self.metrics_
        return self.evaluate(
            test.x, test.y, test.concepts, test.bank, bank_names=task.bank_names, train_bank=train.bank
        )

    @property
    def _fitted(self) -> Fitted:
        if self._result is None:
            raise InputError("This Excavator has not been fitted. Call fit first, or use excavate.load.")
        return self._result

    @property
    def concepts_(self) -> list[Concept]:
        """One entry for each column of ``predict_concepts``: the provided concepts, then the discovered."""
        fitted = self._fitted
        if fitted.whole is None:
            return fitted.concepts
        numbers, sizes = (
            fitted.whole.sample.tolist(),
            fitted.record["provided_sizes"] + (fitted.all_labels == 1).sum(0).tolist(),
        )
        return [
            replace(
                c,
                size=size,
                prototypes=[numbers[i] for i in c.prototypes],
                near_misses=[numbers[i] for i in c.near_misses],
            )
            for c, size in zip(fitted.concepts, sizes, strict=True)
        ]

    @property
    def labels_(self) -> np.ndarray:
        """The discovered labels of the training rows, ``[N, discovered]``: 1, 0, or NaN for unsure."""
        return self._fitted.all_labels.numpy()

    @property
    def record_(self) -> dict[str, Any]:
        """How the run was made: its settings, back end and timings. It is saved with the run."""
        return self._fitted.record

    @property
    def classes_(self) -> np.ndarray:
        return self._fitted.classes.values

    @property
    def model_(self) -> CEM:
        """The final model, a plain ``nn.Module``."""
        return self._fitted.final

    def _run(self, X: Any, interventions: Any, only: str) -> tuple[CEMOutput, Tensor]:
        encoder = self._fitted.encoder
        rows = encoder.read(unpack(X)[0], "X")
        for line in encoder.unknowns(X):
            note(line)
        names = [concept.name for concept in self._fitted.concepts]
        states = states_by_name(
            names, self.record_.get("renamed_columns", {}), interventions, "interventions", len(rows)
        )
        states = fill_slots(states, self.model_)
        return run_cem(self.model_, encoder.encode(rows), states, only=only), states

    def predict(self, X: Any, interventions: Any = None) -> Any:
        """Class labels, of the same kind as ``y`` was.

        Args:
            interventions: Shaped like ``predict_concepts(X)``: 1 or 0 sets a concept, NaN leaves it alone.
                A data frame's columns are matched by name, and those that it lacks are left alone.
        """
        device = X.device if isinstance(X, Tensor) else torch.device("cpu")
        return self._fitted.classes.decode(self._run(X, interventions, "task_logits")[0].task_logits.argmax(1), device)

    def predict_proba(self, X: Any, interventions: Any = None) -> Any:
        """Class probabilities ``[N, classes]``, in the order of ``classes_``."""
        return like(self._run(X, interventions, "task_logits")[0].task_logits.softmax(1), X)

    def predict_concepts(self, X: Any) -> Any:
        """Concept probabilities ``[N, provided + discovered]``."""
        return like(self._run(X, None, "concept_logits")[0].concept_logits[:, : len(self.concepts_)].sigmoid(), X)

    def contributions(self, X: Any, interventions: Any = None) -> Any:
        """``[N, concepts]``: the predicted class's logit, less what it would be with that concept flipped."""
        output, states = self._run(X, interventions, "latent")
        return like(contributions(self.model_, output.latent, states)[:, : len(self.concepts_)], X)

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

        Rows whose inputs the model was trained on are left out of the scores. Frames' columns are matched by name.

        Args:
            concepts: The provided concepts' true values on these rows.
            bank: ``[N, B]``: the true values of concepts that discovery might have found.
            train_bank: The same columns on the training rows. Matches are chosen there or, without it, for each
                half of ``X`` on the other half.
        """
        fitted = self._fitted
        X, y, concepts = unpack(X, y, concepts)
        rows = fitted.encoder.read(X, "X")
        codes, keys = fitted.classes.encode(y, len(rows)), fitted.encoder.keys(rows)
        provided = [concept.name for concept in fitted.concepts if concept.provided]
        truth = states_by_name(provided, self.record_.get("renamed_columns", {}), concepts, "concepts", len(rows))
        known = read_bank(bank, bank_names, train_bank, len(rows), len(fitted.all_labels))
        if known and known.train is not None and fitted.whole:
            known = replace(known, train=known.train[fitted.whole.sample])
        scored, notes = fair_rows(keys, fitted.seen, fitted.encoder.unknowns(X))
        x = fitted.encoder.encode(rows)
        first = run_cem(fitted.initial, x, only="task_logits").task_logits.argmax(1).cpu()
        before = share_right(first[scored], codes[scored]) if scored.any() else None
        if fitted.test is not None and fitted.record.get("source"):
            fitted.record = fitted.record | {"evaluated_again": True}
        tested = Rows(run_cem(fitted.final, x, only="latent").latent.cpu(), codes, truth.cpu())
        fitted.test = Test(tested, known, before, scored, keys, notes)
        with seeded(self.seed, self.device), use_backend(self.backend):
            fitted.metrics, fitted.explained = evaluate(fitted), explained_rows(fitted, rows, x)
        return fitted.metrics

    def review(
        self, rename: Mapping[str, str] | None = None, merge: Sequence[Sequence[str]] = (), drop: Sequence[str] = ()
    ) -> Excavator:
        """A copy with discovered concepts renamed, merged or dropped, all by their present names.

        After a merge or a drop, the layers above the backbone are refitted, and scored on the last test rows.
        """
        result = copy.copy(self)
        with seeded(self.seed, self.device), use_backend(self.backend):
            fitted = result._result = reviewed(self._fitted, {} if rename is None else rename, merge, drop)
        with seeded(self.seed, self.device), use_backend(self.backend):
            fitted.metrics = evaluate(fitted) if fitted.test else None
        return result

    def suggest_names(self, words: Sequence[str], model: str | None = None) -> dict[str, str]:
        """Give each discovered concept the word that fits it best, as its ``suggestion``. Nothing is renamed.

        Args:
            model: A Hugging Face text encoder for texts, or an image-text model for images.
        """
        from .naming import suggested

        self._fitted.concepts = suggested(self._fitted, words, model, self.device)
        return {concept.name: concept.suggestion for concept in self.concepts_ if concept.suggestion}

    @property
    def metrics_(self) -> dict[str, Any]:
        """The result of the last ``evaluate``, or the same keys with ``None`` for the scores."""
        return self._fitted.metrics or blank_metrics(self._fitted)

    def report(self, path: str | Path) -> Path:
        """Write one offline HTML page about the concepts, and the last evaluation if there was one."""
        write_whole(Path(path), render_report(self._fitted, self.metrics_).encode(errors="replace"))
        return Path(path)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a run folder that ``excavate.load`` opens."""
        metrics = self.metrics_
        write_run(Path(folder), self._fitted, metrics, render_report(self._fitted, metrics), overwrite=overwrite)
        return Path(folder)


def load(folder: str | Path, backbone: nn.Module | None = None, *, device: str | torch.device = "auto") -> Any:
    """The ``Excavator`` or ``Educer`` in a run folder. If it used your own backbone, pass one of that architecture."""
    if "kind" in read_description(Path(folder)):
        from .educer import load_educer

        return load_educer(Path(folder), device)
    return around(read_run(Path(folder), backbone, choose_device(device)), backbone)


def around(fitted: Fitted, backbone: nn.Module | None = None) -> Excavator:
    """The ``Excavator`` of a run that has been read."""
    record, encoder = fitted.record, fitted.encoder
    settings = {
        name: value for name, value in record["settings"].items() if name != "fine_tuning_epochs" or record["fine_tune"]
    }
    model = Excavator(
        record["method"],
        record["max_concepts"],
        fitted.final.device,
        record["seed"],
        backbone=encoder.name
        if isinstance(encoder, Pretrained)
        else getattr(fitted.final.backbone, "builtin_name", backbone),
        fine_tune=record["fine_tune"],
        **settings,
    )
    model._result = fitted
    return model
