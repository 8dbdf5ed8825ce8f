"""The one training loop. It takes a batch source and a loss, and knows nothing of concepts."""

import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.optim.adamw import adamw

Loss = Callable[..., Tensor]  # (model, *batch) -> scalar

# An estimate, not measured on a GPU: a cold compile takes about 30 s and saves 1 to 2 ms a step.
STEPS_THAT_REPAY_COMPILING = 20_000
_WARM_UP = 0.15


class BatchSource(Protocol):
    """Yields one epoch of batches, on the model's device, each time it is iterated."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.0
    one_cycle: bool = False  # rise to the learning rate, then fall to zero; otherwise it is constant
    patience: int | None = None  # stop after this many epochs with no better validation loss

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 2 or not self.learning_rate > 0:
            raise ValueError(f"Expected epochs ≥ 1, batch_size ≥ 2 and learning_rate > 0, got {self}.")

    def rate_at(self, fraction: float) -> float:
        if not self.one_cycle:
            return self.learning_rate
        return self.learning_rate * min(fraction / _WARM_UP, (1 - fraction) / (1 - _WARM_UP))


def worth_compiling(device: torch.device, steps: int) -> bool:
    return device.type == "cuda" and steps >= STEPS_THAT_REPAY_COMPILING and not _missing_to_compile(device)


def _missing_to_compile(device: torch.device) -> str | None:
    """What ``torch.compile`` would lack. It writes Triton for a GPU, which needs C, and C++ for the CPU."""
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton"
    variable, usual = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++", "clang++", "cl"])
    compilers = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, compilers)):
        return f"a compiler ({' or '.join(compilers)})"
    if not Path(sysconfig.get_path("include", "venv"), "Python.h").exists():
        return "Python's C headers"
    return None


def require_compiler(device: torch.device) -> None:
    """Refuse ``compile=True`` where ``torch.compile`` cannot work."""
    if missing := _missing_to_compile(device):
        raise ValueError(f"torch.compile needs {missing}, which this machine lacks. Install it, or turn compile off.")


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """bfloat16 on GPUs that have it. It needs no loss scaling, and so no check on the host."""
    enabled = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.autocast("cuda" if enabled else "cpu", torch.bfloat16, enabled=enabled)


def _evaluate(loss: Loss, model: nn.Module, *batch: Tensor) -> Tensor:
    return loss(model, *batch)


@cache
def _compiled(device_type: str) -> Loss:
    # Steps of small models are bound by launches, which CUDA graphs remove.
    return torch.compile(_evaluate, dynamic=False, mode="reduce-overhead" if device_type == "cuda" else None)


class _Scored(nn.Module):
    """A loss may call any of a model's methods, and DistributedDataParallel follows only ``forward``."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(self.model, *batch)


def _forward(scored: nn.Module, *batch: Tensor) -> Tensor:
    value: Tensor = scored(*batch)
    return value


def _mean_of_processes(value: Tensor) -> Tensor:
    distributed.all_reduce(value)
    return value / distributed.get_world_size()


class Step:
    """One AdamW update. Nothing in it waits for the device. A parameter may carry a ``learning_rate_scale``."""

    def __init__(self, model: nn.Module, loss: Loss, weight_decay: float, *, compile: bool) -> None:
        self.model, self.loss, self.weight_decay, self.compile = model, loss, weight_decay, compile
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        # The functional optimiser, since the class imports the compiler: two seconds on every run.
        self.groups: dict[float, list[tuple[Tensor, ...]]] = {}
        for p in self.parameters:
            state = p, torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device)
            self.groups.setdefault(getattr(p, "learning_rate_scale", 1.0), []).append(state)

    def __call__(self, batch: Sequence[Tensor], learning_rate: float) -> Tensor:
        if self.compile:
            torch.compiler.cudagraph_mark_step_begin()
        with mixed_precision(self.device):
            value = (_compiled(self.device.type) if self.compile else _evaluate)(self.loss, self.model, *batch)
        value.backward()
        for scale, group in self.groups.items():
            self._update(group, scale * learning_rate)
        return value.detach()

    @torch.no_grad()
    def _update(self, group: list[tuple[Tensor, ...]], learning_rate: float) -> None:
        updated = [(p, p.grad, *state) for p, *state in group if p.grad is not None]
        parameters, gradients, means, squares, counts = map(list, zip(*updated, strict=True))
        adamw(
            *(parameters, gradients, means, squares, [], counts),
            fused=self.device.type in ("cpu", "cuda"),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None


@torch.enable_grad()
def train(
    model: nn.Module,
    batches: BatchSource,
    loss: Loss,
    schedule: Schedule,
    *,
    validation: BatchSource | None = None,
    compile: bool = False,
    together: bool = False,
    on_progress: Callable[[float], None] | None = None,
) -> int:
    """Minimise ``loss(model, *batch)``, and leave the model in evaluation mode.

    With ``schedule.patience`` and ``validation``, training stops early and the last weights are kept.

    Args:
        together: Average the gradients over the processes of ``torch.distributed``, each with its own batches.
        on_progress: Called after each step with the share of the schedule that is done.

    Returns:
        The number of epochs run.
    """
    model.zero_grad()
    step = Step(model, loss, schedule.weight_decay, compile=compile)
    if compile:
        require_compiler(step.device)
    if together:
        step.model = nn.parallel.DistributedDataParallel(_Scored(model, loss), find_unused_parameters=True)
        step.loss = _forward
    steps, done = schedule.epochs * len(batches), 0
    best, best_epoch = math.inf, 0
    for epoch in range(1, schedule.epochs + 1):
        model.train()
        for batch in batches:
            value = step(batch, schedule.rate_at((done + 0.5) / steps))
            done += 1
            if on_progress:
                on_progress(done / steps)
        model.eval()
        value = _mean_of_processes(value.clone()) if together else value
        if not value.isfinite():
            raise FloatingPointError(
                f"The loss became {float(value)} in epoch {epoch}. Lower the learning rate, or rescale the inputs."
            )
        if validation is not None and schedule.patience is not None:
            with torch.no_grad(), mixed_precision(step.device):
                value = torch.stack([loss(model, *batch) * len(batch[0]) for batch in validation]).sum()
            total = float(_mean_of_processes(value) if together else value)
            if total < best:
                best, best_epoch = total, epoch
            elif epoch - best_epoch >= schedule.patience:
                break
    if together:  # machines round differently, and each has its own batch statistics
        for tensor in model.state_dict().values():
            distributed.broadcast(copy := tensor.contiguous(), 0)
            tensor.copy_(copy)
    return epoch
