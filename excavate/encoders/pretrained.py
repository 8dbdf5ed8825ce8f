"""Encoders that run a pretrained network over each row once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError, as_input_error
from .base import Encoder


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Loads a pretrained model without using up random numbers, and words what goes wrong."""
    try:
        with torch.random.fork_rng([]):
            yield
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{name} needs {error.name}. Install Excavate with its 'text' extra.") from error
    except Exception as error:  # the hubs' clients raise many kinds
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"Cannot load the model {name!r}. Check its name, and the network: {cause}") from error


class Pretrained(Encoder):
    """The network is loaded when first needed. ``tuned`` holds its weights if they are no longer the published ones."""

    slow = True

    def __init__(self, name: str, device: torch.device, tuned: dict[str, Tensor] | None = None) -> None:
        self.name, self.device, self.tuned = name, device, tuned or {}

    def build(self) -> nn.Module:
        raise NotImplementedError

    def prepare(self, rows: Any, chosen: Sequence[int]) -> Tensor:
        """The network's input for some of the rows."""
        raise NotImplementedError

    def batches(self, rows: Any) -> list[list[int]]:
        # On a CPU, larger activations are fresh pages from the system each time.
        size = 8 if self.device.type == "cpu" else 128
        return [part.tolist() for part in torch.arange(len(rows)).split(size)]

    @cached_property
    def net(self) -> nn.Module:
        with loading(self.name):
            net = self.build()
            if self.tuned:
                net.load_state_dict(self.tuned)
        return net.to(self.device).eval()

    def weights(self) -> dict[str, Tensor]:
        return self.tuned

    @torch.no_grad()
    def encode(self, rows: Any, report: Callable[[float], None] = lambda share: None) -> Tensor:
        net, batches, x = self.net, self.batches(rows), None
        with as_input_error(), ThreadPoolExecutor(1) as reader:  # prepares the next batch while this one runs
            upcoming = reader.submit(self.prepare, rows, batches[0])
            for done, batch in enumerate(batches, 1):
                inputs = upcoming.result()
                if done < len(batches):
                    upcoming = reader.submit(self.prepare, rows, batches[done])
                features = net(inputs.to(self.device))
                x = features.new_empty(len(rows), features.shape[1]) if x is None else x
                x[batch] = features
                report(done / len(batches))
        assert x is not None
        return x
