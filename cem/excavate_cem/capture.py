"""The one way to read a model's activations and gradients. It leaves the model as it was."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .feeding import Call, calls
from .layers import POOLS, Layer, LayerSpec, batch_first, by_position, find_layers, first_tensor, replaced

Change = Callable[[Layer, Tensor], Tensor]


class _Finished(Exception):
    """Ends a pass once every layer has been seen."""


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """In evaluation mode and frozen, so that no statistic moves and no weight gets a gradient."""
    modes = [(module, module.training) for module in model.modules()]
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.eval()
        for parameter in learning:
            parameter.requires_grad_(False)
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for parameter in learning:
            parameter.requires_grad_(True)


@contextmanager
def tapped(layers: Sequence[Layer], change: Change, *, at_input: bool = False) -> Iterator[Counter[str]]:
    """Pass each layer's tensor through ``change``. Yields how often each has been called; clear it between passes."""
    seen: Counter[str] = Counter()

    def hook(layer: Layer, _: nn.Module, *values: Any) -> Any:
        value = values if at_input else values[-1]
        seen[layer.name] += 1
        if layer.call is None and seen[layer.name] > 1:
            raise ValueError(
                f"Layer {layer.name!r} runs more than once in a pass. Choose a call, as in '{layer.name}@1'."
            )
        if seen[layer.name] - 1 != (layer.call or 0):
            return None
        tensor = first_tensor(value)
        if tensor is None:
            raise ValueError(f"Layer {layer.name!r} has no floating-point {'input' if at_input else 'output'}.")
        return replaced(value, tensor, change(layer, tensor))

    with ExitStack() as hooks:
        for layer in layers:
            register = layer.module.register_forward_pre_hook if at_input else layer.module.register_forward_hook
            hooks.enter_context(register(partial(hook, layer), with_kwargs=at_input))
        yield seen


def logits_of(output: Any) -> Tensor:
    logits = output["logits"] if isinstance(output, Mapping) and "logits" in output else first_tensor(output)
    if logits is None:
        raise ValueError(f"The model must return logits, but returned {type(output).__name__}.")
    return logits[:, None] if logits.ndim == 1 else logits


class Capture:
    """Reads many layers in one pass, on the model's device.

    Args:
        layers: Names or modules. Of a tuple or mapping, the first floating-point tensor is read.
        pool: ``"mean"`` averages over positions: those of a feature map, or the tokens that the attention
            mask keeps. ``"channels-first"`` and ``"channels-last"`` say which layout it is. By default a
            layer is flattened.
        at_input: Read what goes into each layer.
        prepare: Makes a batch from a list of paths or texts.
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
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"The model must be an nn.Module, got {type(model).__name__}.")
        if pool not in POOLS or (batch_size is not None and batch_size < 1):
            raise ValueError(f"Expected pool among {POOLS} and batch_size ≥ 1, got {pool!r} and {batch_size}.")
        self.model, self.layers, self.pool, self.at_input = model, find_layers(model, layers), pool, at_input
        self.batch_size, self.prepare, self.names = batch_size, prepare, [layer.name for layer in self.layers]
        self.shapes: dict[str, torch.Size] = {}  # of one example, when first seen
        self._has_run_whole = False
        self._columns: list[Any] | None = None  # of the first data frame

    def _by_name(self, examples: Any) -> Any:
        """A data frame with its columns in the order of the first one that was given."""
        if not hasattr(examples, "columns") or list(examples.columns) == list(range(len(examples.columns))):
            return examples
        self._columns = self._columns or list(examples.columns)
        if set(examples.columns) != set(self._columns):
            odd = sorted(map(str, set(examples.columns) ^ set(self._columns)))
            raise ValueError(f"The data frames differ in their columns: only some have {odd[:8]}.")
        return examples[self._columns]

    def calls(self, examples: Any) -> Iterator[Call]:
        on_cpu = next(self.model.parameters(), torch.zeros(())).device.type == "cpu"
        for call in calls(
            self._by_name(examples), self.model, self.batch_size or (32 if self.prepare else 256), self.prepare
        ):
            # On a CPU, activations that outgrow the caches cost more than large batches save.
            values = sum(each[0].numel() * (1 if each.is_floating_point() else 512) for each in call.tensors)
            size = self.batch_size or max(1, (1_300_000 if on_cpu else 10_000_000) // max(values, 1))
            yield from (call.take(slice(start, start + size)) for start in range(0, len(call), size))

    def _run(self, call: Call, change: Change) -> Any:
        with borrowed(self.model), tapped(self.layers, change, at_input=self.at_input) as seen:
            try:
                output = self.model(*call.args, **call.kwargs)
            except (RuntimeError, TypeError) as error:
                if self._has_run_whole or isinstance(error, torch.OutOfMemoryError):
                    raise
                shapes = [list(each.shape) for each in call.tensors]
                raise ValueError(f"The model cannot take a batch of shape {shapes}: {error}") from error
        for layer in self.layers:
            if seen[layer.name] <= (layer.call or 0):
                raise ValueError(f"Layer {layer.name!r} did not run. Choose one that the model's forward calls.")
        self._has_run_whole = True
        return output

    def tensors(self, call: Call, *, whole: bool = False) -> tuple[dict[str, Tensor], Tensor | None]:
        """Each layer's own tensor and, if the pass is ``whole``, the logits."""
        found, size = {}, len(call)

        def keep(layer: Layer, tensor: Tensor) -> Tensor:
            found[layer.name] = batch_first(layer, tensor, size).clone()  # a later layer may work in place
            if self._has_run_whole and not whole and len(found) == len(self.layers):
                raise _Finished
            return tensor

        try:
            with torch.no_grad():
                output = self._run(call.placed(self.model), keep)
        except _Finished:
            return found, None
        return found, logits_of(output) if whole else None

    def vectors(self, tensors: dict[str, Tensor], call: Call, *, gradient: bool = False) -> dict[str, Tensor]:
        """``[N, D]`` for each layer. A pooled gradient is the effect of moving every position alike: their sum."""
        vectors = {}
        for layer in self.layers:
            positions = by_position(layer, tensors[layer.name].float(), self.pool)
            first = self.shapes.setdefault(layer.name, tensors[layer.name].shape[1:])
            if self.pool is None and first != tensors[layer.name].shape[1:]:
                raise ValueError(
                    f"Layer {layer.name!r} has shape {list(first)} for some examples and "
                    f"{list(tensors[layer.name].shape[1:])} for others. Pass pool='mean', or pad them alike."
                )
            mask = call.kwargs.get("attention_mask")
            if positions.shape[1] == 1:
                vector = positions[:, 0]
            elif mask is not None and mask.shape == positions.shape[:2]:
                mask = mask.to(positions)[..., None]
                vector = (positions * mask).sum(1) / (1 if gradient else mask.sum(1).clamp(min=1))
            else:
                vector = positions.sum(1) if gradient else positions.mean(1)
            if not vector.sum().isfinite() and not vector.isfinite().all():
                kind = "gradients" if gradient else "activations"
                raise ValueError(
                    f"Layer {layer.name!r} has NaN or infinite {kind}. Check the examples and the weights."
                )
            vectors[layer.name] = vector
        return vectors

    def activations(self, examples: Any) -> dict[str, Tensor]:
        """``[N, D]`` for each layer."""
        parts = [self.vectors(self.tensors(call)[0], call) for call in self.calls(examples)]
        if not parts:
            raise ValueError("There are no examples.")
        return {name: torch.cat([part.pop(name) for part in parts]) for name in self.names}

    def traced(self, call: Call) -> tuple[dict[str, Tensor], Tensor]:
        """Each layer's tensor, and logits that can be differentiated by it. Gradients must be enabled."""
        found: dict[str, Tensor] = {}

        def keep(layer: Layer, tensor: Tensor) -> Tensor:
            found[layer.name] = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
            return found[layer.name].clone()

        with ExitStack() as settings:
            if any(isinstance(module, nn.RNNBase) for module in self.model.modules()):
                settings.enter_context(torch.backends.cudnn.flags(enabled=False))  # it has no backward in eval mode
            return found, logits_of(self._run(call, keep))

    def gradients(self, call: Call, chosen: Callable[[Tensor], Sequence[Tensor]]) -> list[dict[str, Tensor]]:
        """For each output ``[N]`` that ``chosen`` takes from the logits, its gradient ``[N, D]`` at each layer."""
        with torch.inference_mode(False), torch.enable_grad():
            found, logits = self.traced(call.placed(self.model))
            gradients = []
            for output in chosen(logits):
                wanted = [found[name] for name in self.names]
                parts: Sequence[Tensor | None] = [None] * len(wanted)
                if output.requires_grad:
                    parts = torch.autograd.grad(output.sum(), wanted, retain_graph=True, allow_unused=True)
                tensors = {}
                for layer, part in zip(self.layers, parts, strict=True):
                    if part is None:
                        raise ValueError(f"The target does not depend on layer {layer.name!r}. Choose another layer.")
                    tensors[layer.name] = batch_first(layer, part, len(call))
                gradients.append(self.vectors(tensors, call, gradient=True))
        return gradients

    def logits(self, call: Call, change: Change = lambda _, tensor: tensor) -> Tensor:
        """The model's logits, with each layer's tensor passed through ``change``."""
        return logits_of(self._run(call.placed(self.model), change))
