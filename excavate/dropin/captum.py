"""Captum's ``captum.concept`` interface on our capture and CAVs. Changing the import is enough.

It differs where Captum can mislead: the model runs in evaluation mode and is then put back, splits are
seeded and stratified, and a saved CAV is used only if the weights, the data and the settings are the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call, as_call, padding_mask
from excavate_cem.running import borrowed, callers_precision, full_precision

from ..data.splits import CAV_HELD_OUT
from ..errors import InputError, as_input_error
from ..posthoc.cav import require_examples
from ..posthoc.store import Store, example_keys
from ..runs.journal import digest
from .captum_parts import (
    CAV,
    Classifier,
    Concept,
    ConceptInterpreter,
    CustomIterableDataset,
    DefaultClassifier,
    concepts_to_str,
    dataset_to_dataloader,
    train_sets,
)

__all__ = [
    "CAV",
    "TCAV",
    "Classifier",
    "Concept",
    "ConceptInterpreter",
    "CustomIterableDataset",
    "DefaultClassifier",
    "concepts_to_str",
    "dataset_to_dataloader",
]

Sets = Sequence[Sequence[Concept]]


def _batches(concept: Concept) -> Iterable[Call]:
    if concept.data_iter is None:
        raise InputError(
            f"{concept} has no data, and no CAV was saved for these concept names with these weights and settings."
        )
    return map(as_call, concept.data_iter)


def _check_sets(sets: Sets) -> None:
    by_id: dict[int, Concept] = {}
    for concepts in sets:
        if len({concept.id for concept in concepts}) < max(2, len(concepts)):
            raise InputError(f"An experimental set needs two or more concepts with distinct ids, got {concepts}.")
        for concept in concepts:
            other = by_id.setdefault(concept.id, concept)
            if other.name != concept.name or other.data_iter is not concept.data_iter:
                raise AssertionError(f"{other} and {concept} share an id. Give each concept its own.")


def _outputs(logits: Tensor, target: Any) -> list[Tensor]:
    """One output for each row, as Captum's ``target`` picks it: for all rows alike, or from a list."""
    if target is None and logits[0].numel() > 1:
        raise InputError(f"The model has outputs of shape {list(logits.shape[1:])}. Pass target to choose one.")
    picks = target if isinstance(target, list) else [0 if target is None else target] * len(logits)
    try:
        return [torch.stack([row[pick] for row, pick in zip(logits, picks, strict=True)])]
    except IndexError as error:
        raise InputError(f"The target is not among the model's outputs: {error}.") from error


class TCAV(ConceptInterpreter):
    """Takes Captum's arguments. ``seed``, and the ``pool`` and ``logits`` of ``tcav``, may be added."""

    def __init__(
        self,
        model: nn.Module,
        layers: Any,
        model_id: str = "default_model_id",
        classifier: Any = None,
        layer_attr_method: Any = None,
        attribute_to_layer_input: bool = False,
        save_path: str = "./cav/",
        **classifier_kwargs: Any,
    ) -> None:
        if not model_id:
            raise AssertionError("model_id cannot be empty. Name the model, or leave it out.")
        self.model, self.model_id, self.save_path = model, model_id, save_path
        self.classifier, self.classifier_kwargs = classifier or DefaultClassifier(), classifier_kwargs
        self.layer_attr_method, self.attribute_to_layer_input = layer_attr_method, attribute_to_layer_input
        self.layers = self._capture(layers).names
        self.concepts: set[Concept] = set()
        self.cavs: dict[str, dict[str, CAV]] = {}
        self._kept: tuple[str, Store] | None = None
        CAV.create_cav_dir_if_missing(save_path, model_id)

    def _capture(self, layers: Any) -> Capture:
        with as_input_error():
            options = {name: self.classifier_kwargs.get(name) for name in ("pool", "logits")}
            return Capture(
                self.model, layers, at_input=self.attribute_to_layer_input, keep_probabilities=True, **options
            )

    def _state(self) -> tuple[str, Store]:
        """A digest of all but the data that a CAV depends on, and the activations kept since it last changed."""
        kind = type(self.classifier)
        plain = {name: value for name, value in vars(self.classifier).items() if isinstance(value, int | float | str)}
        self._classifier_settings = getattr(self, "_classifier_settings", None) or (kind.__qualname__, plain)
        settings = (self._classifier_settings, sorted(self.classifier_kwargs.items()), self.attribute_to_layer_input)
        key = digest(repr(self.model), *self.model.state_dict().values(), *self.model.buffers(), settings)
        if self._kept is None or self._kept[0] != key or self._kept[1].capture.names != self.layers:
            self._kept = key, Store(self._capture(self.layers))
        return self._kept

    @full_precision()
    def generate_activation(self, layers: Any, concept: Concept) -> None:
        """Activations are kept in memory, for all of this object's layers."""
        self._state()[1].add(_batches(concept), str(concept))

    def generate_activations(self, concept_layers: dict[Concept, list[str]]) -> None:
        for concept, layers in concept_layers.items():
            self.generate_activation(layers, concept)

    def generate_all_activations(self) -> None:
        self.generate_activations(dict.fromkeys(self.concepts, self.layers))

    def load_cavs(self, concepts: Sequence[Concept]) -> tuple[list[str], dict[Concept, list[str]]]:
        """Load the set's saved CAVs that are still valid. Returns the other layers, and the same by concept."""
        key, store = self._state()
        missing = self._load(concepts, key, cache(lambda concept: _fingerprint(store, concept)))
        return missing, dict.fromkeys(concepts, missing) if missing else {}

    def _load(self, concepts: Sequence[Concept], key: str, fingerprint: Any) -> list[str]:
        missing = []
        for layer in self.layers:
            try:
                cav = CAV.load(self.save_path, self.model_id, concepts, layer)
            except Exception:  # unpickling raises many kinds
                cav = None  # damaged, or Captum's own: either way it is trained again
            if (
                cav is not None
                and cav.made_from[:1] == [key]
                and [each.name for each in cav.concepts] == [each.name for each in concepts]
                and all(
                    c.data_iter is None or fingerprint(c) == d for c, d in zip(concepts, cav.made_from[1:], strict=True)
                )
            ):
                self.cavs.setdefault(concepts_to_str(concepts), {})[layer] = cav
            else:
                missing.append(layer)
        return missing

    @full_precision()
    def compute_cavs(
        self, experimental_sets: Sets, force_train: bool = False, processes: int | None = None
    ) -> dict[str, dict[str, CAV]]:
        """``processes`` is ignored, since all sets are trained as one batch."""
        _check_sets(experimental_sets)
        self.concepts.update(concept for concepts in experimental_sets for concept in concepts)
        key, store = self._state()
        # Activations that are already kept cost only a digest, and a one-shot iterator can be read only once.
        keys = cache(lambda concept: store.add(_batches(concept), str(concept)))

        @cache
        def fingerprint(concept: Concept) -> str:
            again = iter(concept.data_iter) is not concept.data_iter and not store.rows
            return _fingerprint(store, concept) if again else digest(sorted(keys(concept)))

        stale = [each for each in experimental_sets if force_train or self._load(each, key, fingerprint)]
        rows = {concept: store.rows_of(keys(concept)) for concepts in stale for concept in concepts}
        for concept, own in rows.items():
            if not own or type(self.classifier).__name__ == "DefaultClassifier":
                require_examples(len(own), str(concept))
        for layer in self.layers if stale else []:
            x = {concept: store.take(layer, own) for concept, own in rows.items()}
            for concepts, stats in zip(stale, self._train(stale, x), strict=True):
                cav = CAV(concepts, layer, stats, self.save_path, self.model_id)
                cav.made_from = [key, *(digest(sorted(keys(concept))) for concept in concepts)]
                cav.save()
                self.cavs.setdefault(concepts_to_str(concepts), {})[layer] = cav
        if stale or getattr(self, "_last_key", key) != key:
            self.cavs = {k: each for k, each in self.cavs.items() if all(c.made_from[0] == key for c in each.values())}
        self._last_key = key
        return self.cavs

    def _train(self, sets: Sets, x: dict[Concept, Tensor]) -> list[dict[str, Any]]:
        options = self.classifier_kwargs
        if type(self.classifier).__name__ == "DefaultClassifier":
            trained = train_sets(sets, x, options.get("test_split_ratio", CAV_HELD_OUT), options.get("seed", 0))
            return [stats | {"classes": [c.id for c in each]} for stats, each in zip(trained, sets, strict=True)]
        results = []
        for concepts in sets:
            ids = torch.cat([torch.full((len(x[c]),), c.id, device=x[c].device) for c in concepts])
            loader = DataLoader(TensorDataset(torch.cat([x[c] for c in concepts]), ids), batch_size=64)
            stats = self.classifier.train_and_eval(loader, **options) or {}
            classes = [int(each) for each in self.classifier.classes()]
            results.append({"weights": torch.as_tensor(self.classifier.weights()).clone(), "classes": classes} | stats)
        return results

    @full_precision()
    def interpret(
        self,
        inputs: Any,
        experimental_sets: Sets,
        target: Any = None,
        additional_forward_args: Any = None,
        processes: int | None = None,
        **kwargs: Any,
    ) -> dict[str, dict[str, dict[str, Tensor]]]:
        """``{set key: {layer: {"sign_count", "magnitude"}}}``, with one value for each concept of the set."""
        if "attribute_to_layer_input" in kwargs:
            raise AssertionError("Pass attribute_to_layer_input to TCAV, so that CAVs and gradients share a tensor.")
        if kwargs and self.layer_attr_method is None:
            raise TypeError(f"{', '.join(kwargs)} applies only with a layer_attr_method.")
        extra = additional_forward_args
        given = as_call(inputs)
        call = Call(
            (*given.args, *(() if extra is None else extra if isinstance(extra, tuple) else (extra,))), given.kwargs
        )
        if isinstance(target, Tensor):
            target = target.item() if target.numel() == 1 else target.tolist()
        if isinstance(target, list) and len(target) != len(call):
            raise InputError(f"target has {len(target)} entries for {len(call)} inputs.")
        with as_input_error():
            batches = iter(self._attributions(call, len(given.args), target, kwargs))
            batch: dict[str, Tensor] | None = next(batches)  # a mistake shows before the CAVs are trained
            cavs = self.compute_cavs(experimental_sets)
            scores: dict[str, dict[str, Tensor]] = {concepts_to_str(concepts): {} for concepts in experimental_sets}
            orders = {concepts_to_str(concepts): [c.id for c in concepts] for concepts in experimental_sets}
            while batch is not None:
                for key, sums in scores.items():
                    for layer, attributions in batch.items():
                        stats = cavs[key][layer].stats
                        derivatives = stats["weights"].to(attributions) @ attributions.T
                        derivatives = derivatives[[list(stats["classes"]).index(each) for each in orders[key]]]
                        sums[layer] = sums.get(layer, 0) + torch.stack([(derivatives > 0).sum(1), derivatives.sum(1)])
                batch = next(batches, None)
        return {
            key: {
                layer: dict(zip(("sign_count", "magnitude"), each / len(call), strict=True))
                for layer, each in sums.items()
            }
            for key, sums in scores.items()
        }

    def _attributions(
        self, whole: Call, n_inputs: int, target: Any, options: dict[str, Any]
    ) -> Iterable[dict[str, Tensor]]:
        capture, method, done = self._capture(self.layers), self.layer_attr_method, 0
        if not len(whole):
            raise InputError("There are no inputs.")
        # A method's own options, such as baselines, may have one entry for each input, so it gets them all at once.
        for call in capture.calls(whole) if method is None else [whole.placed(self.model)]:
            own = target[done : done + len(call)] if isinstance(target, list) else target
            done += len(call)
            if method is None:
                yield capture.gradients(call, lambda logits, own=own: _outputs(logits, own))[0]  # type: ignore[misc]
                continue
            capture.read(call.take(slice(2)))  # shows how the layers are laid out
            readings, mask = {}, padding_mask(call, capture.model)
            for layer in capture.layers:
                method.layer = layer.module
                with borrowed(self.model), callers_precision():
                    found = method.attribute(
                        call.args[0] if n_inputs == 1 else call.args[:n_inputs],
                        target=own,
                        additional_forward_args=call.args[n_inputs:] or None,
                        attribute_to_layer_input=self.attribute_to_layer_input,
                        **options,
                    )
                tensors = [each.detach() for each in (found if isinstance(found, tuple | list) else [found])]
                readings[layer.name] = capture.reading(layer.name, tensors, len(call), mask, is_gradient=True)
            yield capture.vectors(readings)


def _fingerprint(store: Store, concept: Concept) -> str:
    return digest(sorted(key for call in store.capture.calls(_batches(concept)) for key in example_keys(call)))
