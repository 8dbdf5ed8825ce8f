"""Audits: a concept library scanned against classes and layers, and held to what its user expects."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from excavate_cem.layers import LayerSpec, find_layers

from ..data.examples import concept_called
from ..data.names import close_matches
from ..errors import InputError, as_input_error
from .findings import BOUND, Finding, TCAVResult
from .sensitivity import by_target, tcav
from .subject import class_called

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
_LINE = re.compile(
    r"(?P<concept>.+?)\s+(?P<verb>matters?|do(?:es)?(?:\s+not|n['\u2019]t)\s+matter)\s+(?:for|to)\s+(?P<target>.+?)"
    r"(?:\s+at\s+(?P<layer>\S+?))?(?:\s+\(?bound\s+(?P<bound>\d*\.?\d+)\)?)?\.?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Expectation:
    text: str
    concept: str
    matters: bool
    target: int | None  # None for every class that is scanned
    layer: str | None
    bound: float


@dataclass(frozen=True)
class Verdict:
    expectation: Expectation
    outcome: str  # pass, fail or inconclusive
    evidence: Finding  # the one that decided it
    doubt: str | None = None  # how the real logits contradict the first-order effects, if they do


@dataclass(frozen=True)
class Audit:
    scan: TCAVResult
    verdicts: list[Verdict]
    class_names: Mapping[int, str]

    @property
    def outcome(self) -> str:
        outcomes = {verdict.outcome for verdict in self.verdicts}
        return next(each for each in (FAIL, INCONCLUSIVE, PASS) if each in outcomes or each == PASS)

    def report(self, path: str | Path) -> Path:
        return self.scan.report(path, self.class_names, verdicts=self.verdicts)


def _parse(
    line: str, concepts: list[str], layers: list[str], targets: list[int], number_of: Callable[[str], int]
) -> Expectation:
    parts = _LINE.fullmatch(line)
    if parts is None:
        raise InputError("Expected 'X matters for Y', 'X does not matter for Y' or 'X matters for nothing'.")
    name = parts["concept"].strip("\"'")
    concept = concept_called(name, concepts) or concept_called(re.sub(r"(?i)^the\s+", "", name), concepts)
    if concept is None:
        raise InputError(f"The library has no concept {name!r}. {close_matches(name, concepts)}")
    matters, nothing = parts["verb"].lower().startswith("m"), parts["target"].lower() in ("nothing", "anything")
    target = None if nothing else number_of(parts["target"].strip("\"'"))
    if target is not None and target not in targets:
        raise InputError(f"There are no inputs of class {parts['target']}, so it is not scanned.")
    if parts["layer"] and parts["layer"] not in layers:
        raise InputError(f"Layer {parts['layer']!r} is not scanned. {close_matches(parts['layer'], layers)}")
    matters = matters and parts["target"].lower() != "nothing"
    return Expectation(line, concept, matters, target, parts["layer"], float(parts["bound"] or BOUND))


def _doubt(expectation: Expectation, own: list[Finding], at_any_layer: list[Finding]) -> Verdict | None:
    """An inconclusive verdict, if the real shift of the logit says that the first-order effects cannot be trusted."""
    bound = expectation.bound
    seen = {each.target for each in at_any_layer if abs(each.effect) > bound}
    for each in own:
        if each.is_reversed(bound):
            return Verdict(expectation, INCONCLUSIVE, each, "the logit really moves the other way")
        if abs(each.logit_shift) > bound and each.target not in seen:
            return Verdict(expectation, INCONCLUSIVE, each, "the logit really moves, but through no scanned layer")
    return None


def judge(expectation: Expectation, findings: list[Finding]) -> Verdict:
    """An effect counts if it is significant and reaches the bound. It is absent if its whole interval is inside."""
    at_any_layer = [
        each for each in findings if each.concept == expectation.concept and expectation.target in (None, each.target)
    ]
    own = [each for each in at_any_layer if expectation.layer in (None, each.layer)]

    def size(value: float) -> float:
        return value if expectation.matters else abs(value)

    def reach(each: Finding) -> float:
        return max(size(each.effect_low), size(each.effect_high))

    present = [
        each
        for each in own
        if each.significant and size(each.effect) >= expectation.bound and not each.is_reversed(expectation.bound)
    ]
    strongest = max(present, key=lambda each: size(each.effect), default=None)
    if strongest and not expectation.matters:  # one sound finding is enough to refute
        return Verdict(expectation, FAIL, strongest)
    if doubted := _doubt(expectation, own, at_any_layer):
        return doubted
    if strongest:
        return Verdict(expectation, PASS, strongest)
    widest = max(own, key=reach)
    absent = FAIL if expectation.matters else PASS
    return Verdict(expectation, absent if reach(widest) < expectation.bound else INCONCLUSIVE, widest)


def audit(
    model: nn.Module,
    layers: LayerSpec | Sequence[LayerSpec],
    concepts: Mapping[str, Any],
    random: Any,
    inputs: Any,
    target: int | Sequence[int] | None = None,
    *,
    expect: str | Iterable[str] = (),
    class_names: Mapping[int, str] | None = None,
    **options: Any,
) -> Audit:
    """Run ``tcav``, with the same arguments, and check it against lines like ``striped matters for zebra``."""
    with as_input_error():
        names = [layer.name for layer in find_layers(model, layers)]
    groups, classes = by_target(inputs, target), class_names or {}
    targets = [number for _, each in groups for number in ([1] if each is None else each)]
    if groups and groups[0][1] is None:  # a regressor, whose output may have a name
        classes = {1: classes.get(1, classes.get(0, "the output"))}
    expectations = []
    for number, line in enumerate(expect.splitlines() if isinstance(expect, str) else expect, 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            try:
                expectations.append(
                    _parse(text, list(concepts), names, targets, lambda name: class_called(name, classes))
                )
            except InputError as error:
                raise InputError(f"Expectation {number}, {text!r}: {error}") from None
    if expect != () and not expectations:
        raise InputError("There are no expectations to check. Write one to a line, as in 'striped matters for zebra'.")
    scan = tcav(model, layers, concepts, random, inputs, target, **options)
    if scan.has_one_output and list(classes) == [0]:
        raise InputError(
            f"The model has one output, and class 0 is its negative. If {classes[0]!r} is the output itself, leave "
            "target out. Otherwise name class 1 too."
        )
    short = {number: name.split(",")[0] for number, name in classes.items()}
    return Audit(scan, [judge(each, scan.findings) for each in expectations], short)
