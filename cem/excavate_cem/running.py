"""Runs someone else's model so that its layers can be watched, and leaves it as it was."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import nn

_suspended: ContextVar[tuple[tuple[str, torch.dtype], ...]] = ContextVar("suspended autocast", default=())


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside ``torch.compile``, ``DataParallel`` and ``DistributedDataParallel``."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """In evaluation mode and frozen, so that no statistic moves and no weight gets a gradient.

    Compiled code and PyTorch's fused transformer are set aside too, since both skip hooks.
    """
    modes = [(module, module.training) for module in model.modules()]
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    was_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        for parameter in learning:
            parameter.requires_grad_(False)
        torch.backends.mha.set_fastpath_enabled(False)
        with ExitStack() as settings:
            if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it takes seconds
                settings.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
        for module, mode in modes:
            module.training = mode
        for parameter in learning:
            parameter.requires_grad_(True)


@contextmanager
def full_precision() -> Iterator[None]:
    """Suspends the caller's autocast, which would round our statistics. ``callers_precision`` brings it back."""
    active = [(kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    token = _suspended.set((*_suspended.get(), *active))
    try:
        with ExitStack() as settings:
            for kind, _ in active:
                settings.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        _suspended.reset(token)


@contextmanager
def callers_precision() -> Iterator[None]:
    """For the model's own passes, which may depend on the autocast that they were called in."""
    with ExitStack() as settings:
        for kind, dtype in _suspended.get():
            settings.enter_context(torch.autocast(kind, dtype))
        yield
