"""What TCAV found, and what else can be done with its CAVs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.running import borrowed, full_precision

from ..errors import InputError, as_input_error
from ..seeding import seeded

BOUND = 0.5  # in standard deviations of the random examples: a smaller effect is of no note
SHOWN_COLUMNS = ["concept", "layer", "target", "score", "effect", "logit_shift", "p_corrected", "significant"]


@dataclass(frozen=True)
class Finding:
    concept: str
    layer: str
    target: int
    score: float  # share of the inputs whose logit rises along the CAV, averaged over the runs
    p_value: float  # before correction
    significant: bool  # after it
    cav_accuracy: float  # on held-out examples; 0.5 is chance
    p_corrected: float
    effect: float  # the first-order change in the logit from a random example to one of the concept, in random SDs
    effect_low: float  # its interval, which excludes 0 just where the finding is significant
    effect_high: float
    score_sd: float  # over the runs
    magnitude: float  # the mean derivative along the unit CAV
    runs: int
    examples: int
    inputs: int
    logit_shift: float  # the real change in the logit, in its own random SDs: a check on the effect

    def is_reversed(self, bound: float) -> bool:
        """Whether the effect and the real shift lie beyond ``bound`` on opposite sides."""
        figures = self.effect, self.logit_shift
        return min(figures) < -bound and max(figures) > bound


@dataclass(frozen=True, repr=False)
class TCAVResult:
    findings: list[Finding]
    cavs: dict[tuple[str, str], Tensor]  # by concept and layer: the runs' mean, at unit length
    capture: Capture
    concepts: Mapping[str, Any]
    test: str
    alpha: float
    relative: bool
    has_one_output: bool

    def __repr__(self) -> str:
        return str(self.to_frame()[SHOWN_COLUMNS])

    def to_frame(self) -> Any:
        """One row for each concept, layer and target. For each target and layer, the largest effect is first."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.findings))

    def _cav(self, concept: str, layer: str | None) -> tuple[str, Tensor]:
        layer = self.capture.names[-1] if layer is None else layer
        if (concept, layer) not in self.cavs:
            raise InputError(f"There is no CAV of {concept!r} at {layer!r}. There are {list(self.cavs)[:12]}.")
        return layer, self.cavs[concept, layer]

    @full_precision()
    def similarities(self, examples: Any, layer: str | None = None) -> Tensor:
        """``[N, concepts]``: the cosines between activations and CAVs, by default at the last layer."""
        capture, layer = self.capture, self._cav(next(iter(self.concepts)), layer)[0]
        cavs = torch.stack([self.cavs[name, layer] for name in self.concepts], 1)
        with as_input_error():
            vectors = (capture.vectors(capture.read(call)[0])[layer] for call in capture.calls(examples))
            return torch.cat([cavs[:0], *(functional.normalize(each, dim=1) @ cavs for each in vectors)]).cpu()

    def sort(self, examples: Any, concept: str, layer: str | None = None) -> Tensor:
        """The examples' positions, from the most like the concept to the least."""
        self._cav(concept, layer)
        column = list(self.concepts).index(concept)
        return self.similarities(examples, layer)[:, column].argsort(descending=True, stable=True)

    @full_precision()
    def dream(
        self, concept: str, layer: str | None = None, *, start: Tensor | None = None, steps: int = 60, seed: int = 0
    ) -> Tensor:
        """Empirical DeepDream: an input optimised to point along the CAV, within the range of the concept's examples.

        Args:
            start: One input, with no batch axis. By default, faint noise.
        """
        (layer, cav), capture = self._cav(concept, layer), self.capture
        sample = next(capture.calls(self.concepts[concept] if start is None else start[None]), None)
        if sample is None or len(sample.tensors) > 1 or not sample.tensors[0].is_floating_point():
            raise InputError("Only a model with one floating-point input can dream. Pass one such input as start=.")
        like = sample.placed(capture.model).tensors[0]
        (low, high), is_image = like.aminmax(), like.ndim == 4 and min(like.shape[2:]) >= 16
        with seeded(seed, like.device), torch.inference_mode(False), torch.enable_grad(), borrowed(capture.model):
            x = like.mean() + like.std() / 10 * torch.randn_like(like[:1]) if start is None else like.clone()
            for _ in range(steps):
                x.requires_grad_()
                # Shifting and blurring favour patterns over the noise that fools a network.
                shifted = x.roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3)) if is_image else x.clone()
                call = Call((shifted,)) if sample.args else Call((), dict.fromkeys(sample.kwargs, shifted))
                (slope,) = torch.autograd.grad(capture.vectors(capture.read_with_graph(call))[layer][0] @ cav, x)
                if is_image:
                    slope = functional.avg_pool2d(slope.mean(1, keepdim=True) + slope / 3, 3, 1, 1)
                x = (x + (high - low) / 90 * slope / slope.abs().mean().clamp(min=1e-30)).detach().clamp(low, high)
        return x[0].cpu()

    def report(self, path: str | Path, class_names: Mapping[int, str] | None = None, **sections: Any) -> Path:
        """Write one offline HTML page of the findings."""
        from ..report.posthoc import render_tcav
        from ..runs.files import write_whole

        write_whole(Path(path), render_tcav(self, class_names or {}, **sections).encode(errors="replace"))
        return Path(path)
