"""The public model for EDUCE."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from excavate_cem import EDUCE, Schedule, train
from excavate_cem.educe import SHORTEST, EDUCEOutput
from excavate_kernels import select_backend

from ..data.identity import text_keys
from ..data.inputs import Classes, read_states
from ..data.names import by_name
from ..data.splits import Seen
from ..data.task import Task
from ..discovery.settings import configured, require
from ..encoders.choice import DEFAULT_TEXT_MODEL
from ..encoders.words import Worded, Words, word_spans
from ..errors import InputError
from ..evaluation.bank import read_bank
from ..evaluation.excerpts import Read, blank_metrics, evaluate_excerpts, examples_shown
from ..evaluation.fairness import fair_rows
from ..evaluation.metrics import States, match_unscored
from ..report.templating import render
from ..seeding import checked_seed, seeded
from .devices import choose_device
from .files import as_json, as_safetensors, write_whole
from .folder import DESCRIPTION, SETTINGS, damaged, read_checked, read_description, read_json, write_folder
from .journal import Journal, Outcome, Report, digest
from .options import as_toml
from .progress import Progress
from .storage import read_seen

_STEPS, _FEWEST_ROWS = 1200, 20


@dataclass(frozen=True)
class EDUCESettings:
    epochs: int | None = None  # by default, about 1,200 steps
    batch_size: int = 64
    learning_rate: float = 5e-3
    weight_decay: float = 0.1
    concept_weight: float = 0.7
    sparsity_weight: float = 2.0
    longest: int = 4  # words in an excerpt

    def __post_init__(self) -> None:
        require(
            self,
            (self.epochs or 1) > 0 and self.epochs != 0 and self.learning_rate > 0,
            "epochs and learning_rate above 0",
        )
        require(self, self.batch_size >= 2 and self.longest >= SHORTEST, f"batch_size ≥ 2 and longest ≥ {SHORTEST}")
        require(self, min(self.weight_decay, self.concept_weight, self.sparsity_weight) >= 0, "weights of at least 0")


class TextBatches:
    """Each pass deals the texts anew into batches of like length, in random order."""

    def __init__(self, texts: Worded, y: Tensor, size: int) -> None:
        self.texts, self.y, self.size = texts, y.to(texts.vectors.device), size
        self.count = sum(1 for _ in texts.batches(size))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Sequence[Tensor]]:
        batches = list(self.texts.batches(self.size, torch.randperm(len(self.y)).tolist()))
        for number in torch.randperm(len(batches)).tolist():
            yield *self.texts.batch(batches[number]), self.y[batches[number]]


class Educer:
    """Classifies texts by concepts that it finds itself, each shown by an excerpt (EDUCE).

    Args:
        backbone: A Hugging Face text encoder, or a text file of word vectors. It is not trained.
        settings: Fields of ``EDUCESettings``.
    """

    method = "educe"

    def __init__(
        self,
        n_concepts: int = 10,
        device: str | torch.device = "auto",
        seed: int = 0,
        *,
        backbone: str = DEFAULT_TEXT_MODEL,
        progress: bool = True,
        **settings: Any,
    ) -> None:
        if not hasattr(n_concepts, "__index__") or not 1 <= n_concepts <= 256:
            raise InputError(f"The number of concepts must be from 1 to 256, got {n_concepts!r}.")
        self.n_concepts, self.seed, self.progress = int(n_concepts), checked_seed(seed), progress
        (self.settings,), self.device = configured([EDUCESettings()], settings), choose_device(device)
        self.words = Words(str(backbone), self.device)
        self.record_: dict[str, Any] = {}

    def fit(self, X: Any, y: Any, *, checkpoints: str | Path | None = None) -> "Educer":
        start, texts, settings = time.perf_counter(), self.words.encoder.read(X, "X"), self.settings
        if len(texts) < _FEWEST_ROWS or not any(text.strip() for text in texts):
            raise InputError(f"Training needs at least {_FEWEST_ROWS} texts, not all empty. There are {len(texts)}.")
        classes = Classes.of(y, len(texts))
        codes, progress = classes.encode(y, len(texts)), Progress(self.progress)
        record = {
            "method": self.method,
            "seed": self.seed,
            "max_concepts": self.n_concepts,
            "settings": asdict(settings),
        }
        with seeded(self.seed, self.device):
            with progress.stage("Computing word vectors") as report:
                worded = self.words.encode(texts, report)
            job = {"data": digest(texts, codes), "settings": digest(record, self.words.source, self.words.checksum)}
            journal = Journal(progress, self.device, Path(checkpoints) if checkpoints else None, job)
            model = EDUCE(worded.vectors.shape[1], self.n_concepts, len(classes.values), longest=settings.longest)
            model.centre.copy_(worded.vectors[1:].mean(0))

            batches = TextBatches(worded, codes, settings.batch_size)
            epochs = record["epochs"] = settings.epochs or min(60, max(2, round(_STEPS / len(batches))))

            def run(report: Report) -> Outcome:
                schedule = Schedule(
                    epochs, settings.batch_size, settings.learning_rate, settings.weight_decay, one_cycle=True
                )
                weights = settings.concept_weight, settings.sparsity_weight
                train(
                    model.to(self.device),
                    batches,
                    lambda net, *batch: net.loss(*batch, *weights),
                    schedule,
                    on_progress=report,
                )
                return model.state_dict(), None

            model.load_state_dict(journal.stage("Training", run)[0])
        self.model_, self._classes = model.to(self.device).eval(), classes
        self.record_ = record | {
            "backend": select_backend(self.device).name,
            "device": str(self.device),
            "stages": [{"stage": title, "seconds": round(seconds, 3)} for title, seconds in progress.stages],
            "seconds": round(time.perf_counter() - start + journal.earlier_seconds, 3),
        }
        self._train = Read(texts, worded, self._run(worded), codes)
        self._present = self._train.present
        keys = text_keys(texts).unique()
        self._seen: Seen | None = Seen(keys, keys, keys[:0])
        self.metrics_ = blank_metrics(self.record_, self.model_, self._present, self.classes_.tolist())
        self._shown = examples_shown(self._train, self.classes_.tolist())
        return self

    def fit_task(self, task: Task, checkpoints: Path | None = None, /, **record: Any) -> dict[str, Any]:
        """Fit on a task's training rows, and return the evaluation on its test rows."""
        self.fit(task.train.x, task.train.y, checkpoints=checkpoints)
        self.record_.update(record, source=task.source, notes=task.notes)
        test = task.test
        return self.evaluate(test.x, test.y, test.bank, bank_names=task.bank_names, train_bank=task.train.bank)

    @property
    def classes_(self) -> np.ndarray:
        return self._classes.values

    def _texts(self, X: Any) -> list[str]:
        if not self.record_:
            raise InputError("This Educer has not been fitted. Call fit first, or use excavate.load.")
        return self.words.encoder.read(X, "X")

    def _encoded(self, X: Any) -> tuple[list[str], Worded]:
        texts = self._texts(X)
        return texts, self.words.encode(texts)

    @torch.no_grad()
    def _run(self, worded: Worded, interventions: Any = None) -> EDUCEOutput:
        interventions = by_name(interventions, [f"concept {j + 1}" for j in range(self.n_concepts)], "interventions")
        states = read_states(interventions, "interventions", len(worded.rows), self.n_concepts).to(self.device)
        batches = list(worded.batches(256))
        outputs = [self.model_(*worded.batch(rows), states[rows]) for rows in batches]
        order = torch.tensor([row for rows in batches for row in rows]).argsort()
        return EDUCEOutput(*(torch.cat(parts).cpu()[order] for parts in zip(*outputs, strict=True)))

    def explain(self, X: Any, interventions: Any = None) -> tuple[EDUCEOutput, list[list[str]]]:
        """The model's outputs, and for each text the excerpt that each concept picked, whether present or not."""
        texts, worded = self._encoded(X)
        output = self._run(worded, interventions)
        excerpts = []
        for text, ranges in zip(texts, output.excerpts.tolist(), strict=True):
            words = word_spans(text)
            excerpts.append([text[words[first][0] : words[end - 1][1]] if end else "" for first, end in ranges])
        return output, excerpts

    def predict(self, X: Any, interventions: Any = None) -> Any:
        """Class labels. ``interventions`` ``[N, concepts]`` sets a concept with 1 or 0, or leaves it with NaN."""
        codes = self._run(self._encoded(X)[1], interventions).task_logits.argmax(1)
        return self._classes.decode(codes, torch.device("cpu"))

    def predict_concepts(self, X: Any) -> np.ndarray:
        """``[N, concepts]``: a concept is present above 0.5."""
        return self._run(self._encoded(X)[1]).concept_logits.sigmoid().numpy()

    def evaluate(
        self, X: Any, y: Any, bank: Any = None, *, bank_names: Sequence[str] | None = None, train_bank: Any = None
    ) -> dict[str, Any]:
        """Score the model on test texts, as ``Excavator.evaluate`` does. The report then shows these."""
        texts = self._texts(X)
        codes, known = (
            self._classes.encode(y, len(texts)),
            read_bank(bank, bank_names, train_bank, len(texts), len(self._present)),
        )
        scored, notes = fair_rows(text_keys(texts), self._seen, [])
        if scored.any():
            texts = [text for text, is_scored in zip(texts, scored.tolist(), strict=True) if is_scored]
            codes, known = codes[scored], known and known.take(scored)
        worded, classes = self.words.encode(texts), self.classes_.tolist()
        test = Read(texts, worded, self._run(worded), codes)
        with seeded(self.seed, self.device):
            self.metrics_ = blank_metrics(self.record_, self.model_, self._present, classes)
            self.metrics_ |= {"test_rows": int(scored.sum()), "notes": [*self.metrics_["notes"], *notes]}
            if scored.any():
                evaluate_excerpts(self.metrics_, self.model_, test, self._present, known)
            elif known:
                informative = known.informative(codes.new_empty(len(codes), 0))
                match_unscored(self.metrics_, informative, States(self._present, None), States(test.present, None))
            self._shown = examples_shown(test, classes)
        return self.metrics_

    def _page(self) -> bytes:
        return render("educe.html", metrics=self.metrics_, rows=len(self._present), **self._shown).encode(
            errors="replace"
        )

    def report(self, path: str | Path) -> Path:
        write_whole(Path(path), self._page())
        return Path(path)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a run folder that ``excavate.load`` opens."""
        description = {
            "kind": self.method,
            "record": self.record_,
            "classes": self._classes.describe(),
            "words": {"source": self.words.source, "checksum": self.words.checksum},
            "shown": self._shown,
        }
        options = self.record_.get("options") or {key: self.record_[key] for key in ("method", "seed", "max_concepts")}
        seen = {f"seen.{name}": keys for name, keys in vars(self._seen).items()} if self._seen else {}
        files = {
            "model.safetensors": as_safetensors(self.model_.state_dict()),
            "labels.safetensors": as_safetensors({"labels": self._present.float()} | seen),
            "metrics.json": as_json(self.metrics_),
            "report.html": self._page(),
            SETTINGS: as_toml(options | {"settings": self.record_["settings"]}),
        }
        write_folder(Path(folder), description, files, overwrite=overwrite)
        return Path(folder)


def load_educer(folder: Path, device: str | torch.device) -> "Educer":
    description = read_description(folder)
    try:
        weights, rows = (
            safetensors.torch.load(read_checked(folder, f"{name}.safetensors", description))
            for name in ("model", "labels")
        )
        record = description["record"]
        educer = Educer(record["max_concepts"], device, record["seed"], **record["settings"])
        educer.words, educer.record_ = Words(device=educer.device, **description["words"]), record
        educer._classes, educer._present = Classes.described(description["classes"]), rows["labels"] == 1
        educer._seen = read_seen(rows)
        with torch.random.fork_rng([]):  # new layers draw first weights
            sizes = weights["namer.weight"].shape[1], educer.n_concepts, len(educer.classes_)
            educer.model_ = EDUCE(*sizes, longest=educer.settings.longest).eval().to(educer.device)
        educer.model_.load_state_dict(weights)
        educer.metrics_, educer._shown = read_json(folder, "metrics.json"), description["shown"]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise damaged(folder / DESCRIPTION, repr(error)) from error
    return educer
