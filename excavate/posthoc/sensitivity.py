"""Testing with Concept Activation Vectors (Kim et al., 2018)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from operator import index
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem.capture import Capture
from excavate_cem.feeding import Call
from excavate_cem.layers import LayerSpec
from excavate_cem.outputs import LogitsSpec
from excavate_cem.running import full_precision

from ..data.splits import training_mask
from ..errors import InputError, as_input_error, note
from ..seeding import seeded
from .cav import CLASSIFIERS, held_out_accuracy, require_examples, separate
from .findings import BOUND, Finding, TCAVResult
from .gradients import Gradients
from .pushes import BACKGROUND_ROWS, Pushes
from .samples import Contrast, Population, contrasts_of
from .significance import TESTS, estimates, holm, holm_level, spread, t_test_p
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


@dataclass(frozen=True)
class _CAVs:
    """Those of one concept at one layer."""

    directions: Tensor  # [runs, D], at unit length
    accuracy: float


class _Tally:
    """Running sums ``[concepts, runs]`` of the derivatives along each CAV, over one class's inputs at one layer."""

    def __init__(self, cavs: list[_CAVs]) -> None:
        self.cavs, self.count = cavs, 0
        self.positive, self.sums = cavs[0].directions.new_zeros(2, len(cavs), len(cavs[0].directions))

    def add(self, gradients: Tensor) -> None:
        derivatives = torch.stack([each.directions @ gradients.T for each in self.cavs])
        self.count += len(gradients)
        self.positive += (derivatives > 0).sum(2)
        self.sums += derivatives.sum(2)


def _train_cavs(store: Activations, layer: str, contrasts: list[Contrast], settings: TCAVSettings) -> list[_CAVs]:
    trained, runs, last = [], settings.runs, None
    for contrast in contrasts:
        own, others = (rows[:_MOST_NEGATIVES] for rows in contrast.training_rows)
        if others != last:  # most concepts share their negatives
            last, against = others, store.take(layer, others)
            centre = against.mean(0)
            against.sub_(centre)
            among_others = against @ against.T
        x = store.take(layer, own).sub_(centre)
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
        trained.append(_CAVs(cavs, float(accuracy)))
    return trained


def weigh_concepts(
    store: Activations, pushes: Pushes, contrasts: dict[str, Contrast], settings: TCAVSettings
) -> tuple[list[Finding], dict[tuple[str, str], Tensor]]:
    """The findings for concepts whose examples are rows of ``store`` and ``pushes``, and their mean CAVs."""
    layers = list(store.parts)
    cavs = {layer: _train_cavs(store, layer, list(contrasts.values()), settings) for layer in layers}
    tallies = {(layer, target): _Tally(cavs[layer]) for layer, target in pushes.means}
    for stream in pushes.streams:
        for batch in stream:
            for pair, gradients in batch.items():
                tallies[pair].add(gradients)

    table = pushes.table(store.parts)
    smallest = settings.alpha / (len(contrasts) * len(table.candidates))
    tested, fields = [], []
    for number, (name, contrast) in enumerate(contrasts.items()):
        sides = contrast.inside, contrast.outside
        tested += estimates(*table.chosen(contrast.inside.rows + contrast.outside.rows), *sides, smallest)
        gaps, units = spread(table.logits, *sides)
        for (layer, target), shift in zip(table.candidates, (gaps / units).tolist(), strict=True):
            tally = tallies[layer, target]
            scores = tally.positive[number] / tally.count
            described: dict[str, Any] = {
                "concept": name,
                "layer": layer,
                "target": target,
                "score": float(scores.mean()),
                "score_sd": float(scores.std()),
                "magnitude": float(tally.sums[number].mean()) / tally.count,
                "cav_accuracy": cavs[layer][number].accuracy,
                "logit_shift": shift,
                "runs": settings.runs,
                "examples": len(contrast.inside.rows),
                "inputs": tally.count,
            }
            if settings.test == "t-test":
                described["p_value"] = t_test_p(scores)
            fields.append(described)

    level = holm_level([each.p_value for each in tested], settings.alpha)
    p_values = [own.pop("p_value", estimate.p_value) for own, estimate in zip(fields, tested, strict=True)]
    findings = []
    for own, estimate, p_value, corrected in zip(fields, tested, p_values, holm(p_values), strict=True):
        low, high = estimate.interval(level)
        own |= {"effect": estimate.effect, "effect_low": low, "effect_high": high}
        findings.append(Finding(**own, p_value=p_value, p_corrected=corrected, significant=corrected <= settings.alpha))
    findings.sort(key=lambda each: (pushes.targets.index(each.target), layers.index(each.layer), -each.effect))
    mean_cavs = {
        (name, layer): functional.normalize(own.directions.mean(0), dim=0)
        for layer in layers
        for name, own in zip(contrasts, cavs[layer], strict=True)
    }
    return findings, mean_cavs


def by_target(inputs: Any, target: int | Sequence[int] | None) -> list[tuple[Any, list[int] | None]]:
    """Each set of inputs with its classes, which are None where none is named."""
    if target is None:
        if inputs is None:
            raise InputError("Pass inputs, the examples whose logit is scored.")
        if isinstance(inputs, Mapping) and all(isinstance(key, Integral) for key in inputs):
            return [(examples, [index(number)]) for number, examples in inputs.items()]
        if isinstance(inputs, Mapping) and not any(hasattr(each, "shape") for each in inputs.values()):
            raise InputError("Pass target, a class number or several, or inputs as {class number: examples}.")
        return [(inputs, None)]
    several = hasattr(target, "__len__") and getattr(target, "ndim", None) != 0
    try:
        return [(inputs, list(dict.fromkeys(map(index, target if several else [target]))))]  # type: ignore[arg-type]
    except TypeError:
        raise InputError(f"target must be a class number or several, got {target!r}.") from None


def _note_reversals(findings: list[Finding]) -> None:
    doubtful = [each for each in findings if each.significant and each.is_reversed(BOUND)]
    if doubtful:
        first = doubtful[0]
        note(
            f"{len(doubtful)} significant effect(s) point against the real logit, such as that of {first.concept!r} at "
            f"{first.layer!r}: {first.effect:+.1f}, where the logit shifts by {first.logit_shift:+.1f}"
        )


def _read_examples(
    store: Store, pushes: Pushes, concepts: Mapping[str, Any], random: Any
) -> tuple[dict[str, list[int]], list[int] | None]:
    """The rows of each concept and of the pool. The start of the pool goes first, as the background of the pushes."""
    pool_calls = iter(()) if random is None else store.capture.calls(random)

    def background() -> Iterator[Call]:
        while len(store.rows) < BACKGROUND_ROWS and (call := next(pool_calls, None)) is not None:
            yield call

    keys = store.add(background(), "The random pool")
    pushes.end_background()
    rows = {}
    for name, examples in concepts.items():
        rows[name] = store.rows_of(store.add(examples, f"Concept {name!r}"))
        require_examples(len(rows[name]), f"Concept {name!r}")
    keys += store.add(pool_calls, "The random pool")
    return rows, None if random is None else store.rows_of(keys)


@full_precision()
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
    logits: LogitsSpec = None,
    n_inputs: int | None = None,
) -> TCAVResult:
    """How much each concept matters to each class at each layer.

    Every set of examples may be a tensor, an array, a mapping or tuple of those, a list, a Dataset or a loader.

    Args:
        layers: Dotted names, or the modules themselves.
        random: The pool of counterexamples. Without it, each concept is set against the others (relative TCAV).
        inputs: Examples of the class ``target``, or ``{class number: examples}``.
        target: A class number or several. Where the model has one output, that is class 1 and its negative is
            class 0. Leave it out for a regressor.
        runs: CAVs for each concept and layer, each against another draw from the pool.
        classifier: ``"svm"`` as in the paper, or the closed forms ``"ridge"`` and ``"mean"``.
        test: ``"permutation"``, which is calibrated, or the paper's ``"t-test"``, which is not.
        alpha: The chance of any false positive among all findings.
        pool: ``"mean"`` averages a layer over its positions for the CAVs. By default it is flattened.
        at_input: Read what goes into each layer.
        prepare: Makes a batch from a list of paths or texts.
        logits: The position or key of the logits among the model's outputs, or a function that takes them out.
        n_inputs: How many of a loader's tensors the model is given. The others are labels.
    """
    settings = TCAVSettings(runs, classifier, test, alpha)
    if not isinstance(concepts, Mapping) or len(concepts) < (2 if random is None else 1):
        raise InputError("concepts must be {name: examples}, with at least two of them if there is no random pool.")
    groups = by_target(inputs, target)
    if not groups or groups[0][1] == []:
        raise InputError("Name at least one class to score.")
    with as_input_error(), seeded(seed, torch.device("cpu")):
        capture = Capture(
            model,
            layers,
            pool=pool,
            at_input=at_input,
            batch_size=batch_size,
            prepare=prepare,
            logits=logits,
            n_inputs=n_inputs,
        )
        pushes = Pushes(capture, [Gradients(capture, *group) for group in groups], has_background=random is not None)
        has_one_output = pushes.streams[0].has_one_output
        if has_one_output and pushes.targets == [0]:
            note("The model has one output, so class 0 is its negative. For the output itself, leave target out")
        store, holds_concepts = Store(capture, pushes), isinstance(random, Population)
        rows, negatives = _read_examples(store, pushes, concepts, random.examples if holds_concepts else random)
        torch.default_generator.manual_seed(seed)  # loaders draw from it too, and their form should change nothing
        contrasts = contrasts_of(rows, negatives, is_coarse=store.is_coarse, holds_concepts=holds_concepts)
        findings, cavs = weigh_concepts(store, pushes, dict(zip(rows, contrasts, strict=True)), settings)
    _note_reversals(findings)
    return TCAVResult(findings, cavs, capture, concepts, test, alpha, random is None, has_one_output)
