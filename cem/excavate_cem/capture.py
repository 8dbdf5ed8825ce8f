"""The one way to read a model's activations, gradients and logits. It leaves the model as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .feeding import Call, Feeder, padding_mask
from .layers import Change, Layer, LayerSpec, Tap, find_layers, tapped
from .outputs import LogitsSpec, Squash, as_columns
from .readings import POOLS, Reading
from .running import borrowed, callers_precision, full_precision, unwrapped
from .survey import Survey, Surveyor, no_batch_axis

_HALF_SCALE = 256.0  # lifts small gradients into the range of float16


class _Finished(Exception):
    """Ends a pass once every layer has been seen."""


class Capture:
    """Reads many layers in one pass, on the model's device.

    The first pass is traced, to learn which output is the logits, which of a layer's tensors lead to them, and
    which axis holds the features.

    Args:
        layers: Names or modules.
        pool: ``"mean"`` averages over positions: those of a feature map, or the tokens that are no padding.
            ``"channels-first"`` and ``"channels-last"`` also name the feature axis. By default a layer is flattened.
        at_input: Read what goes into each layer.
        prepare: Makes a batch from a list of paths or texts.
        logits: The position or key of the logits among the model's outputs, or a function that takes them out.
        n_inputs: How many of a loader's tensors the model is given. The others are labels.
        keep_probabilities: Score the model's output even if a softmax or sigmoid gave it, and not the logits before.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: LayerSpec | Sequence[LayerSpec],
        *,
        pool: str | None = None,
        at_input: bool = False,
        batch_size: int | None = None,
        prepare: Callable[[list[Any]], Any] | None = None,
        logits: LogitsSpec = None,
        n_inputs: int | None = None,
        keep_probabilities: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"The model must be an nn.Module, got {type(model).__name__}.")
        if pool not in POOLS or any(count is not None and count < 1 for count in (batch_size, n_inputs)):
            raise ValueError(
                f"Expected pool among {POOLS}, batch_size ≥ 1 and n_inputs ≥ 1, got {pool!r}, {batch_size} and "
                f"{n_inputs}."
            )
        self.model = unwrapped(model)
        self.layers = find_layers(model, layers)
        self.names = [layer.name for layer in self.layers]
        self.pool, self.at_input, self.prepare = pool, at_input, prepare
        self._feeder = Feeder(self.model, batch_size, prepare, n_inputs)
        self._logits_spec = logits
        self._shapes: dict[str, list[int]] = {}  # of one example, when first seen
        self._survey: Survey | None = None
        self._squash = None if keep_probabilities else Squash()  # None too once the output proves to be logits

    @property
    def survey(self) -> Survey:
        """What the first pass showed."""
        assert self._survey is not None, "the model has not run"
        return self._survey

    def calls(self, examples: Any) -> Iterator[Call]:
        """The examples in batches, as arguments of the model."""
        return self._feeder.calls(examples)

    @full_precision()
    def activations(self, examples: Any) -> dict[str, Tensor]:
        """``[N, D]`` for each layer."""
        batches = [self.vectors(self.read(call)[0]) for call in self.calls(examples)]
        if not batches:
            raise ValueError("There are no examples.")
        return {name: torch.cat([batch.pop(name) for batch in batches]) for name in self.names}

    @full_precision()
    def gradients(self, call: Call, chosen: Callable[[Tensor], Sequence[Tensor]]) -> list[dict[str, Tensor]]:
        """For each output ``[N]`` that ``chosen`` takes from the logits, its gradient ``[N, D]`` at each layer."""
        gradients = []
        self.differentiate(call, chosen, lambda _, readings: gradients.append(self.vectors(readings)))
        return gradients

    def logits(self, call: Call) -> Tensor:
        with torch.no_grad():
            output, _ = self._run(call.placed(self.model), lambda _, tensors: tensors)
        return self._logits_of_pass(output, len(call))

    def logits_of(self, output: Any, rows: int) -> Tensor:
        """The logits among what the model returned for so many examples."""
        pick = self.survey.pick_logits
        if isinstance(pick, ValueError):
            raise pick
        return as_columns(pick(output), rows)

    def _logits_of_pass(self, output: Any, rows: int) -> Tensor:
        logits = self.logits_of(output, rows)
        return logits if self._squash is None else self._squash.undone(logits)

    def vectors(self, readings: dict[str, Reading]) -> dict[str, Tensor]:
        """``[N, D]`` for each layer. A pooled gradient is the effect of moving every position alike: their sum."""
        vectors = {}
        for name, reading in readings.items():
            first = self._shapes.setdefault(name, reading.shape)
            if self.pool is None and first != reading.shape:
                raise ValueError(
                    f"Layer {name!r} has shape {first} for some examples and {reading.shape} for others. "
                    "Pass pool='mean', or pad them alike."
                )
            vector = reading.flat() if self.pool is None else reading.pooled()
            if not vector.sum().isfinite() and not vector.isfinite().all():
                kind = "gradients" if reading.is_gradient else "activations"
                raise ValueError(f"Layer {name!r} has NaN or infinite {kind}. Check the examples and the weights.")
            vectors[name] = vector
        return vectors

    def reading(
        self,
        name: str,
        tensors: Sequence[Tensor] | dict[int, Tensor],
        rows: int,
        mask: Tensor | None = None,
        *,
        is_gradient: bool = False,
    ) -> Reading:
        """From a layer's own ``tensors``, by their numbers, for a batch of so many rows."""
        parts = self.survey.parts[name]
        by_example = [part.by_example(tensors[part.index], rows) for part in parts]
        if any(len(tensor) != rows for tensor in by_example):
            raise no_batch_axis(name, tensors[parts[0].index].shape, rows)
        return Reading(name, parts, by_example, mask, is_gradient)

    def read(self, call: Call, *, whole: bool = False) -> tuple[dict[str, Reading], Tensor | None]:
        """Each layer's activations and, if the pass is ``whole``, the logits."""
        found: dict[str, dict[int, Tensor]] = {}

        def keep(layer: Layer, tensors: list[Tensor]) -> list[Tensor]:
            # Copied, since a later layer may work in place.
            found[layer.name] = {index: tensors[index].clone() for index in self._wanted(layer, tensors)}
            if self._survey and not whole and len(found) == len(self.layers):
                raise _Finished
            return tensors

        with torch.no_grad():
            output, tap = self._run(call.placed(self.model), keep)
        return self._readings(found, call, tap), self._logits_of_pass(output, len(call)) if whole else None

    def read_with_graph(self, call: Call) -> dict[str, Reading]:
        """Activations that can be differentiated by the call's own tensors. Gradients must be enabled."""
        found, _, tap = self._with_graph(call)
        return self._readings(found, call, tap)

    def differentiate(
        self,
        call: Call,
        chosen: Callable[[Tensor], Sequence[Tensor]],
        use: Callable[[int, dict[str, Reading]], None],
    ) -> None:
        """``use`` gets the number and the gradients of each output ``[N]`` that ``chosen`` takes from the logits."""
        # Still borrowed in the backward pass, where a checkpointed model runs again.
        with torch.inference_mode(False), torch.enable_grad(), borrowed(self.model):
            found, output, tap = self._with_graph(call.placed(self.model))
            keys = [(name, part.index) for name in self.names for part in self.survey.parts[name]]
            leaves = [found[name][index] for name, index in keys]
            for number, values in enumerate(chosen(self._logits_of_pass(output, len(call)))):
                slopes = _slopes(values, leaves)
                for name in self.names:
                    if all(slope is None for (own, _), slope in zip(keys, slopes, strict=True) if own == name):
                        raise ValueError(
                            f"The target does not depend on layer {name!r}, or the model cuts its gradient with "
                            "no_grad or detach. Choose another layer."
                        )
                gradients: dict[str, dict[int, Tensor]] = {name: {} for name in self.names}
                for (name, index), leaf, slope in zip(keys, leaves, slopes, strict=True):
                    gradients[name][index] = torch.zeros_like(leaf) if slope is None else slope
                use(number, self._readings(gradients, call, tap, is_gradient=True))

    def _wanted(self, layer: Layer, tensors: list[Tensor]) -> Sequence[int]:
        return [part.index for part in self.survey.parts[layer.name]] if self._survey else range(len(tensors))

    def _readings(
        self, found: dict[str, dict[int, Tensor]], call: Call, tap: Tap, *, is_gradient: bool = False
    ) -> dict[str, Reading]:
        given, readings = padding_mask(call, self.model), {}
        for name in self.names:
            lengths = tap.lengths.get(name)
            mask = given if lengths is None else torch.arange(int(lengths.max())) < lengths[:, None]
            readings[name] = self.reading(name, found[name], len(call), mask, is_gradient=is_gradient)
        return readings

    def _with_graph(self, call: Call) -> tuple[dict[str, dict[int, Tensor]], Any, Tap]:
        found: dict[str, dict[int, Tensor]] = {}

        def keep(layer: Layer, tensors: list[Tensor]) -> list[Tensor]:
            own = found[layer.name] = {}
            for index in self._wanted(layer, tensors):
                # A node of its own, which is not credited with what reaches the same tensor around this layer.
                tensor = tensors[index]
                own[index] = tensor.clone() if tensor.requires_grad else tensor.detach().requires_grad_()
            return [own[index].clone() if index in own else tensor for index, tensor in enumerate(tensors)]

        with ExitStack() as settings:
            if any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
                settings.enter_context(torch.backends.cudnn.flags(enabled=False))  # it has no backward in eval mode
            return found, *self._run(call, keep)

    def _pass(self, call: Call, change: Change) -> tuple[Any, Tap]:
        with borrowed(self.model), callers_precision(), tapped(self.layers, change, at_input=self.at_input) as tap:
            try:
                with self._squash or nullcontext():
                    output = self.model(*call.args, **call.kwargs)
            except _Finished:
                return None, tap
        for layer in self.layers:
            if tap.calls[layer.name] <= (layer.call or 0):
                raise ValueError(f"Layer {layer.name!r} did not run. Choose one that the model's forward calls.")
        return output, tap

    def _run(self, call: Call, change: Change) -> tuple[Any, Tap]:
        if self._survey:
            return self._pass(call, change)
        surveyor = Surveyor(self.model, call)
        try:
            with surveyor.flow:
                output, tap = self._pass(call, lambda layer, tensors: surveyor.watch(layer, change(layer, tensors)))
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            shapes = [list(each.shape) for each in call.tensors]
            raise ValueError(f"The model cannot take a batch of shape {shapes}: {error}") from error
        squash, self._squash = self._squash, None  # a probing pass must not replace what it has kept
        self._survey = surveyor.survey(output, self._logits_spec, self.pool, self._probe)
        pick = self._survey.pick_logits
        if squash and callable(pick) and squash.gave(pick(output)):
            self._squash = squash
        return output, tap

    def _probe(self, call: Call) -> dict[str, list[Tensor]]:
        """Every layer's tensors for a batch of another size."""
        found = {}

        def keep(layer: Layer, tensors: list[Tensor]) -> list[Tensor]:
            found[layer.name] = [tensor.clone() for tensor in tensors]
            return tensors

        with torch.no_grad():
            self._pass(call.placed(self.model), keep)
        return found


def _slopes(values: Tensor, leaves: list[Tensor]) -> Sequence[Tensor | None]:
    if not values.requires_grad:
        return [None] * len(leaves)
    total = values.float().sum()
    if any(each.dtype == torch.float16 for each in (values, *leaves)):
        scaled = torch.autograd.grad(_HALF_SCALE * total, leaves, retain_graph=True, allow_unused=True)
        if all(each is None or each.isfinite().all() for each in scaled):
            return [None if each is None else each.float() / _HALF_SCALE for each in scaled]
    return torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
