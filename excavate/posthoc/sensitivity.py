"""Testing with Concept Activation Vectors (Kim et al., 2018)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import index
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.layers import LayerSpec

from ..data.splits import training_mask
from ..errors import InputError, as_input_error
from ..seeding import seeded
from .cav import CLASSIFIERS, held_out_accuracy, require_examples, separate
from .findings import Finding, TCAVResult
from .significance import TESTS, holm, margin, permutation_p, t_test_p
from .store import Activations, Store

_MOST_IN_A_SET, _MOST_NEGATIVES = 150, 1000  # for training CAVs; the test uses all examples


@dataclass(frozen=True)
class TCAVSettings:
    runs: int = 20
    classifier: str = "svm"
    test: str = "permutation"
    alpha: float = 0.05

    def __post_init__(self) -> None:
        if self.classifier not in CLASSIFIERS or self.test not in TESTS or self.runs < 2 or not 0 < self.alpha < 1:
            raise InputError(
                f"Expected classifier among {CLASSIFIERS}, test among {TESTS}, runs ≥ 2 and alpha between 0 and 1, "
                f"got {self}."
            )


def class_logits(targets: Sequence[int]) -> Callable[[Tensor], list[Tensor]]:
    def chosen(logits: Tensor) -> list[Tensor]:
        if logits.ndim != 2:
            raise InputError(f"The model must return logits [N, classes], but gives {list(logits.shape)}.")
        for target in targets:
            if not 0 <= target < logits.shape[1]:
                raise InputError(f"There is no class {target}: the model's are numbered 0 to {logits.shape[1] - 1}.")
        return [logits[:, target] for target in targets]

    return chosen


class Gradients:
    """Streams the inputs' gradients. The first batch is run at once, so that a mistake shows before slow work."""

    def __init__(self, capture: Capture, inputs: Any, targets: list[int]) -> None:
        self.capture, self.targets, self._calls = capture, targets, capture.calls(inputs)
        first = next(self._calls, None)
        if first is None:
            raise InputError(f"There are no inputs for class {targets[0]}.")
        self._first = self._of(first)

    def _of(self, call: Call) -> list[dict[str, Tensor]]:
        return self.capture.gradients(call, class_logits(self.targets))

    def __iter__(self) -> Iterator[list[dict[str, Tensor]]]:
        return chain([self._first], map(self._of, self._calls))


@dataclass
class _Contrast:
    """One concept against its negatives, at one layer."""

    directions: Tensor  # [runs + 1, D]: each run's unit CAV, then the difference of the means
    accuracy: float


class _Tally:
    """Running sums over the inputs of one class at one layer, whose size does not depend on how many there are."""

    def __init__(self, contrasts: list[_Contrast]) -> None:
        self.contrasts, self.count = contrasts, 0
        zeros = contrasts[0].directions.new_zeros
        self.gradient = zeros(contrasts[0].directions.shape[1])
        self.positive, self.sums, self.squares = zeros(3, len(contrasts), len(contrasts[0].directions))

    def add(self, gradients: Tensor) -> None:
        derivatives = torch.stack([each.directions @ gradients.T for each in self.contrasts])
        self.count += len(gradients)
        self.gradient += gradients.sum(0)
        self.positive += (derivatives > 0).sum(2)
        self.sums += derivatives.sum(2)
        self.squares += derivatives.square().sum(2)


def _contrasts(
    store: Activations, layer: str, sets: list[tuple[list[int], list[int]]], settings: TCAVSettings
) -> list[_Contrast]:
    contrasts, runs, last = [], settings.runs, None
    for own, others in sets:
        if others != last:  # most concepts share their negatives
            last, against = others, store.take(layer, others)
            centre = against.mean(0)
            against = against[:_MOST_NEGATIVES].sub_(centre)
            among_others = against @ against.T
        x = store.take(layer, own).sub_(centre)
        difference, x = x.mean(0), x[:_MOST_NEGATIVES]
        across = x @ against.T
        gram = torch.cat([torch.cat([x @ x.T, across], 1), torch.cat([across.T, among_others], 1)])
        n = min(len(x), len(against), _MOST_IN_A_SET)
        drawn = [torch.rand(runs, len(part)).argsort(1)[:, :n] + start for part, start in ((x, 0), (against, len(x)))]
        rows, train = torch.cat(drawn, 1).to(x.device), training_mask(runs, [n, n]).to(x.device)
        on = rows < len(x)
        fit = separate(gram[rows[..., None], rows[:, None]], on, train, settings.classifier)
        weights = gram.new_zeros(runs, len(gram)).scatter_(1, rows, fit.weights)
        cavs = functional.normalize(weights[:, : len(x)] @ x + weights[:, len(x) :] @ against, dim=1, eps=1e-30)
        accuracy = held_out_accuracy((fit.decisions > 0) == on, on, train).mean()
        contrasts.append(_Contrast(torch.cat([cavs, difference[None]]), float(accuracy)))
    return contrasts


def _shuffled(rows: list[int]) -> list[int]:
    return [rows[i] for i in torch.randperm(len(rows)).tolist()]


def _with_negatives(concepts: dict[str, list[int]], pool: list[int] | None) -> list[tuple[list[int], list[int]]]:
    """An example of a concept is never also its negative."""
    everything = _shuffled(list(dict.fromkeys(chain(*concepts.values()))) if pool is None else pool)
    sets = []
    for name, own in concepts.items():
        require_examples(len(own), f"Concept {name!r}")
        taken = set(own)
        others = [row for row in everything if row not in taken]
        require_examples(len(others), f"Beside {name!r}, {'the other concepts' if pool is None else 'the random pool'}")
        sets.append((_shuffled(own), others))
    return sets


def weigh_concepts(
    store: Activations,
    concepts: dict[str, list[int]],
    pool: list[int] | None,
    streams: list[Gradients],
    settings: TCAVSettings,
) -> tuple[list[Finding], dict[tuple[str, str], Tensor]]:
    """The findings for concepts whose examples are rows of ``store``, and each one's mean CAV at each layer."""
    layers, sets = list(store.parts), _with_negatives(concepts, pool)
    contrasts = {layer: _contrasts(store, layer, sets, settings) for layer in layers}
    tallies = {
        (layer, target): _Tally(contrasts[layer]) for layer in layers for each in streams for target in each.targets
    }
    for stream in streams:
        for batch in stream:
            for target, gradients in zip(stream.targets, batch, strict=True):
                for layer in layers:
                    tallies[layer, target].add(gradients[layer])
    for (layer, target), tally in tallies.items():
        if not tally.squares.any() and not tally.gradient.any():
            raise InputError(f"Class {target} does not depend on layer {layer!r}: its gradient is 0 for every input.")

    # To first order, what each example's activations add to each class's logit.
    pushes = torch.stack([store.project(layer, each.gradient / each.count) for (layer, _), each in tallies.items()], 1)
    findings = []
    for number, (name, (own, others)) in enumerate(zip(concepts, sets, strict=True)):
        inside, outside = pushes[own], pushes[others]
        p_values = permutation_p(inside, outside, settings.alpha / (len(concepts) * len(tallies)))
        for column, ((layer, target), tally) in enumerate(tallies.items()):
            scores = tally.positive[number, :-1] / tally.count
            effect, half = _effect(inside[:, column], outside[:, column], tally, number)
            findings.append(
                Finding(
                    *(name, layer, target, float(scores.mean())),
                    p_value=float(p_values[column]) if settings.test == "permutation" else t_test_p(scores),
                    significant=False,
                    cav_accuracy=contrasts[layer][number].accuracy,
                    p_corrected=1.0,
                    effect=effect,
                    effect_low=effect - half,
                    effect_high=effect + half,
                    score_sd=float(scores.std()),
                    magnitude=float(tally.sums[number, :-1].mean()) / tally.count,
                    runs=settings.runs,
                    examples=len(own),
                    inputs=tally.count,
                )
            )
    targets = list(dict.fromkeys(target for _, target in tallies))
    findings.sort(key=lambda each: (targets.index(each.target), layers.index(each.layer), -each.effect))
    corrected = holm([each.p_value for each in findings])
    cavs = {
        (name, layer): functional.normalize(contrast.directions[:-1].mean(0), dim=0)
        for layer in layers
        for name, contrast in zip(concepts, contrasts[layer], strict=True)
    }
    pairs = zip(findings, corrected, strict=True)
    return [replace(each, p_corrected=p, significant=p <= settings.alpha) for each, p in pairs], cavs


def _effect(inside: Tensor, outside: Tensor, tally: _Tally, number: int) -> tuple[float, float]:
    """The push of the concept's examples in standard deviations of the others', and half of its 95 % interval."""
    gap, mean = float(inside.mean() - outside.mean()), float(tally.sums[number, -1]) / tally.count
    over_inputs = max(float(tally.squares[number, -1]) / tally.count - mean**2, 0) / max(tally.count - 1, 1)
    variance = float(inside.var() / len(inside) + outside.var() / len(outside)) + over_inputs
    unit = max(float(outside.std()), 1e-6 * abs(gap), 1e-30)
    return gap / unit, margin(
        variance + gap**2 / (2 * len(outside)), min(len(inside), len(outside), tally.count)
    ) / unit


def by_target(inputs: Any, target: int | Sequence[int] | None) -> list[tuple[Any, list[int]]]:
    try:
        if target is None:
            return [(examples, [index(number)]) for number, examples in dict(inputs.items()).items()]
        several = hasattr(target, "__len__") and getattr(target, "ndim", None) != 0
        return [(inputs, list(dict.fromkeys(map(index, target if several else [target]))))]  # type: ignore[arg-type]
    except (TypeError, AttributeError):
        raise InputError("Pass target, a class number or several, or inputs as {class number: examples}.") from None


def tcav(
    model: nn.Module,
    layers: LayerSpec | Sequence[LayerSpec],
    concepts: Mapping[str, Any],
    random: Any = None,
    inputs: Any = None,
    target: int | Sequence[int] | None = None,
    *,
    seed: int = 0,
    runs: int = 20,
    classifier: str = "svm",
    test: str = "permutation",
    alpha: float = 0.05,
    pool: str | None = None,
    at_input: bool = False,
    batch_size: int | None = None,
    prepare: Callable[[list[Any]], Any] | None = None,
) -> TCAVResult:
    """How much each concept matters to each class at each layer.

    Every set of examples may be a tensor, an array, a mapping or tuple of those, a list, a Dataset or a loader.

    Args:
        layers: Dotted names, or the modules themselves.
        random: The pool of counterexamples. Without it, each concept is set against the others (relative TCAV).
        inputs: Examples of the class ``target``, or ``{class number: examples}``.
        runs: CAVs for each concept and layer, each against another draw from the pool.
        classifier: ``"svm"`` as in the paper, or the closed forms ``"ridge"`` and ``"mean"``.
        test: ``"permutation"``, which is calibrated, or the paper's ``"t-test"``, which is not.
        alpha: The chance of any false positive among all findings.
        pool: ``"mean"`` averages a layer over its positions. By default it is flattened.
        at_input: Read what goes into each layer.
        prepare: Makes a batch from a list of paths or texts.
    """
    settings = TCAVSettings(runs, classifier, test, alpha)
    if not isinstance(concepts, Mapping) or len(concepts) < (2 if random is None else 1):
        raise InputError("concepts must be {name: examples}, with at least two of them if there is no random pool.")
    groups = by_target(inputs, target)
    if not groups or not groups[0][1]:
        raise InputError("Name at least one class to score.")
    with as_input_error(), seeded(seed, torch.device("cpu")):
        capture = Capture(model, layers, pool=pool, at_input=at_input, batch_size=batch_size, prepare=prepare)
        streams, store = [Gradients(capture, *group) for group in groups], Store(capture)
        rows = {}
        for name, examples in concepts.items():
            rows[name] = store.distinct(store.add(examples, f"Concept {name!r}"))
            require_examples(len(rows[name]), f"Concept {name!r}")
        negatives = None if random is None else store.distinct(store.add(random, "The random pool"))
        torch.default_generator.manual_seed(seed)  # loaders draw from it too, and their form should change nothing
        findings, cavs = weigh_concepts(store, rows, negatives, streams, settings)
    return TCAVResult(findings, cavs, capture, concepts, test, alpha, relative=random is None)
