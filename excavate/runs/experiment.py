"""One of the paper's experiments: an excavation, its baselines, and all that the figures need of them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from excavate_cem import CBM, CEM, BlackBox, CEMOutput, ConceptModel, run_cem
from excavate_kernels import agreement_matrix

from ..data.task import Task
from ..evaluation import quality
from ..evaluation.bank import RECOVERED_MCC, Bank
from ..evaluation.scores import mean_auc, share_right
from ..seeding import seeded
from .excavator import Excavator
from .stages import Excavation, train_in_cycles
from .training import Training

_PAPER_MATCH = 0.65  # raw agreement with a bank column
_SHARES_SHOWN = 16


class Experiment(Excavator):
    """An ``Excavator`` that keeps its trainer, so that other models can be trained in just the same way."""

    def _excavate(self, training: Training, initial: CEM | None) -> Excavation:
        self.training, self.excavation = training, super()._excavate(training, initial)
        return self.excavation

    def run(self, task: Task, stages: Path, *, steps: bool) -> dict[str, Any]:
        """With ``steps``, also the accuracies after each discovered concept."""
        metrics = self.fit_task(task, stages)
        fitted, P = self._fitted, len(task.concept_names)
        assert fitted.test is not None
        assert fitted.test.bank is not None
        scored = fitted.test.scored
        rows = fitted.test.rows.take(scored)
        x = fitted.encoder.encode(fitted.encoder.read(task.test.x, "X"))
        self.x, self.y = x[scored.to(x.device)], rows.y
        bank = fitted.test.bank.take(scored).informative(rows.states)
        matches = [found for found in metrics["discovered"] if found["match"]]
        values = bank.test[:, [bank.names.index(found["match"]) for found in matches]]
        complements = torch.tensor([found["complement"] for found in matches], dtype=torch.bool)
        self.truth = torch.cat([rows.states, torch.where(complements, 1 - values, values)], 1)
        with seeded(self.seed, self.device):
            plain = self._retrained(0)
            models = {"excavated": fitted.final, "CEM": plain} | dict(self._baselines())
            later = [*map(self._retrained, range(1, len(matches))), fitted.final] if steps and matches else []
            return {
                "metrics": metrics,
                "statistics": self._statistics(metrics, bank),
                "models": {name: self._scores(model) for name, model in models.items()},
                "steps": [self._step(model, P) for model in ([plain, *later] if steps else [])],
                "interventions": self._interventions(P),
                "first_concept": self._first_concept(metrics, bank),
            }

    def _retrained(self, count: int) -> CEM:
        """The final model as it would be with only the first ``count`` discovered concepts."""
        result, training = self.excavation, self.training
        if self.method == "paper":
            return [result.initial, *result.steps][count]
        labels = result.labels[:, : training.data.concepts.shape[1] + count]
        model = training.new_model(labels.shape[1], start=result.initial)
        jitter = training.bears_jitter(result.initial)
        training.fit(model, labels, f"Retraining with {count} new concepts", final=True, jitter=jitter)
        return model

    def _baselines(self) -> Iterator[tuple[str, ConceptModel]]:
        training, concepts, classes = self.training, self.training.data.concepts, self.training.data.n_classes
        builders: dict[str, Callable[..., ConceptModel]] = {
            "CBM": lambda *backbone: CBM(*backbone, concepts.shape[1], classes),  # type: ignore[call-arg]
            "black box": lambda *backbone: BlackBox(*backbone, classes),  # type: ignore[call-arg]
        }
        for name, build in builders.items():
            model, labels = build(*training.new_backbone()).to(self.device), concepts[:, : None if name == "CBM" else 0]
            if self.method == "paper":
                training.fit(model, labels, f"Training the {name}")
            else:
                train_in_cycles(training, model, labels, f"Training the {name}")
                jitter = training.bears_jitter(model)
                training.fit(model, labels, f"Retraining the {name}", final=True, jitter=jitter)
            yield name, model

    def _output(self, model: ConceptModel) -> CEMOutput:
        return CEMOutput(*(part.cpu() for part in run_cem(model, self.x)))

    def _accuracy(self, output: CEMOutput) -> float:
        return share_right(output.task_logits.argmax(1), self.y)

    def _scores(self, model: ConceptModel) -> dict[str, float | None]:
        output, blind = self._output(model), isinstance(model, BlackBox)
        truth = self.truth[:, : self._fitted.n_provided if blind else model.n_concepts]
        scored = (truth.std(0) > 0).nonzero()[:, 0]
        pair = output.embeddings.expand(-1, truth.shape[1], -1)[:, scored], truth[:, scored]
        return {
            "task accuracy": self._accuracy(output),
            "concept AUC": None if blind else mean_auc(output.concept_logits, truth),
            "CAS": quality.concept_alignment(*pair),
            "OIS": quality.oracle_impurity(*pair),
            "NIS": quality.niche_impurity(*pair),
        }

    def _step(self, model: CEM, P: int) -> dict[str, float | None]:
        output = self._output(model)
        logits, truth = output.concept_logits, self.truth[:, : model.n_concepts]
        return {
            "task accuracy": self._accuracy(output),
            "provided concepts' AUC": mean_auc(logits[:, :P], truth[:, :P]),
            "discovered concepts' AUC": mean_auc(logits[:, P:], truth[:, P:]),
        }

    def _interventions(self, P: int) -> dict[str, list[float]]:
        """Cumulative, in the order of the concepts."""
        latent, columns = self._output(self.model_).latent, torch.arange(self.truth.shape[1])

        def curve(first: int) -> list[float]:
            ends = range(first, len(columns) + 1)
            states = (self.truth.where((columns >= first) & (columns < end), torch.nan) for end in ends)
            return [self._accuracy(self._fitted.run(latent, each)) for each in states]

        return {"provided, then discovered": curve(0), "discovered only": curve(P)}

    def _statistics(self, metrics: dict[str, Any], bank: Bank) -> dict[str, float | None]:
        fitted, found, accuracy = self._fitted, metrics["discovered"], metrics["task_accuracy"]
        on = fitted.run(fitted.train.latent).concept_logits[:, fitted.n_provided :] >= 0
        agreements = agreement_matrix(on, bank.train, "raw").amax(1) if found else torch.zeros(0)
        return {
            "Discovered": len(found),
            "No match in bank": int((agreements < _PAPER_MATCH).sum()),
            "Duplicates rejected": metrics["duplicates_rejected"],
            "Duplicates missed": len(found) - len({each["match"] for each in found}),
            "Seconds": metrics["seconds"],
            f"No match at MCC {RECOVERED_MCC}": sum(each["match_mcc"] < RECOVERED_MCC for each in found),
            "Bank concepts recovered": metrics["bank_recovered"],
            "Bank recall": metrics["bank_recovered"] / metrics["bank_size"],
            "Mean match MCC": metrics["mean_match_mcc"],
            "Its chance level": metrics["mean_chance_mcc"],
            "Mean test AUC": metrics["mean_test_auc"],
            "Accuracy": accuracy["final"],
            "with the recovered concepts corrected": accuracy["intervened_recovered"],
            "with all discovered concepts corrected": accuracy["intervened_discovered"],
        }

    def _first_concept(self, metrics: dict[str, Any], bank: Bank) -> dict[str, Any] | None:
        """How common each bank concept is among the rows labelled with it, and among all."""
        if not metrics["discovered"] or bank.train is None:
            return None
        shares: Tensor = torch.stack([bank.train[self._fitted.labels[:, 0] == 1].mean(0), bank.train.mean(0)], 1)
        shown = (shares[:, 0] - shares[:, 1]).abs().argsort(descending=True)[:_SHARES_SHOWN].sort().values.tolist()
        return {
            "match": metrics["discovered"][0]["match"],
            "shares": {bank.names[j]: shares[j].tolist() for j in shown},
        }
