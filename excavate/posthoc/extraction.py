"""Automatic Concept-based Explanations (Ghorbani et al., 2019)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from excavate_cem.capture import Capture
from excavate_cem.layers import LayerSpec
from excavate_cem.outputs import LogitsSpec
from excavate_cem.running import full_precision
from excavate_kernels import KMeans

from ..data.images import is_image_path
from ..discovery.geometry import cluster_means
from ..errors import InputError, as_input_error
from ..seeding import seeded
from .cav import FEWEST_EXAMPLES, require_examples
from .cutting import Cut, Cutter
from .extracted import ACEResult, Extracted
from .gradients import Gradients
from .grids import require_reading_order
from .pushes import Pushes
from .samples import Contrast, shuffled
from .sensitivity import TCAVSettings, weigh_concepts
from .significance import Sample
from .store import Activations
from .units import ColumnGroups, Segments, Spans, Units

MODES = ("segments", "fast", "whole")
_RESOLUTIONS = (15, 50, 80)
_PUBLISHED_IMAGES = 50
_RANDOM_UNITS, _RANDOM_EXAMPLES = 200, 25
_LEAST_EMPHASIS = 0.2
_INSIDE = 0.3  # share of a concept's area that makes a coarser one its parent


def listed_examples(capture: Capture, examples: Any, most: int | None = None) -> list[Any]:
    """Texts as they are, and anything else as tensors that the model takes. With ``most``, a sample."""
    if most is not None and isinstance(examples, list | Tensor):
        examples, most = [examples[i] for i in torch.randperm(len(examples))[:most].tolist()], None
    if isinstance(examples, list) and examples and isinstance(examples[0], str) and not is_image_path(examples[0]):
        if capture.prepare is None:
            raise InputError("Texts need prepare=, a function from a list of texts to the model's input.")
        return examples
    found: list[Tensor] = []
    for call in capture.calls(examples):
        if len(call.tensors) > 1 or not call.tensors[0].is_floating_point() or call.tensors[0].ndim not in (2, 4):
            raise InputError("ACE takes images [N, channels, H, W] or rows [N, D] of floats, or a list of texts.")
        found += call.placed(capture.model).tensors[0].float()
        if most is not None and len(found) >= most:
            break
    return found


def _popular(members: Tensor, size: int, cut: Cut) -> bool:
    """The paper's filter: found in many of the examples, or very often in a few."""
    D, u = min(len(cut.examples), _PUBLISHED_IMAGES), len(cut.units[members, 0].unique())
    return u > D / 2 or (u > D / 4 and size > D) or size > 2 * D


def _parents(cut: Cut, clusters: Tensor, kept: list[int]) -> dict[int, int]:
    """For each cluster, the coarser one within whose units much of its area lies."""
    k = int(clusters.max()) + 2
    inside, areas = torch.zeros(k * k), torch.zeros(k)
    for painted in cut.painted(clusters):
        levels = painted.flatten(1)[:, :: max(1, painted[0].numel() // 2000)] + 1
        for level, own in enumerate(levels):
            areas += own.bincount(minlength=k)
            inside += (own * k + levels[:level]).flatten().bincount(minlength=k * k)
    shares = (inside.view(k, k) / areas.clamp(min=1)[:, None])[1:, 1:].tolist()
    fineness = cluster_means(cut.units[:, 1:2].float(), clusters, k - 1)[:, 0].tolist()
    best = {c: max(kept, key=lambda p: shares[c][p] * (fineness[p] < fineness[c])) for c in kept}
    return {c: p for c, p in best.items() if shares[c][p] >= _INSIDE and fineness[p] < fineness[c]}


@full_precision()
def ace(
    model: nn.Module,
    layer: LayerSpec,
    examples: Any,
    random: Any = None,
    target: int | None = None,
    *,
    mode: str = "segments",
    resolutions: Sequence[int] = _RESOLUTIONS,
    segments: Callable[[Any], Any] | None = None,
    groups: Sequence[Sequence[int]] | None = None,
    column_names: Sequence[str] | None = None,
    clusters: int | Callable[[Tensor], Any] = 25,
    members: int = 40,
    seed: int = 0,
    alpha: float = 0.05,
    prepare: Callable[[list[Any]], Any] | None = None,
    pool: str = "mean",
    logits: LogitsSpec = None,
    n_inputs: int | None = None,
) -> ACEResult:
    """Find the concepts in examples of one class, and rank them by their effect on it.

    Args:
        examples: Images as the model takes them, rows of a table, or with ``prepare`` paths or texts.
        random: Other examples, whose units the concepts are tested against. By default, the class's other units.
        mode: ``"segments"`` cuts images by SLIC, texts into spans and rows into groups of columns. For
            images, ``"fast"`` takes the layer's positions as the units, and ``"whole"`` does not cut.
        resolutions: Segments for each image, at each level.
        segments: Your own cuts: gives an example's label map, or several from coarse to fine.
        groups: Lists of column numbers. By default each column is a group.
        clusters: How many, or a function that gives the cluster of each of the units' vectors ``[U, D]``.
        members: The units nearest a cluster's centre that make its concept. The others are outliers.
        pool, logits, n_inputs: As for ``tcav``. A layer is always averaged over its positions.
    """
    settings = TCAVSettings(alpha=alpha)
    if (
        mode not in MODES
        or members < FEWEST_EXAMPLES
        or min(resolutions, default=0) < 1
        or not (callable(clusters) or clusters > 1)
    ):
        raise InputError(f"Expected mode among {MODES}, resolutions ≥ 1, clusters ≥ 2 and members ≥ {FEWEST_EXAMPLES}.")
    if target is None:
        raise InputError("Pass target, the number of the class that the examples show.")
    with as_input_error(), seeded(seed, torch.device("cpu")):
        capture = Capture(model, [layer], pool=pool or "mean", prepare=prepare, logits=logits, n_inputs=n_inputs)
        own = listed_examples(capture, examples)
        if len(own) < FEWEST_EXAMPLES:
            raise InputError(
                f"There are {len(own)} examples. ACE needs at least {FEWEST_EXAMPLES}, and about 50 is usual."
            )
        pushes = Pushes(capture, [Gradients(capture, own, [target])])
        is_image = isinstance(own[0], Tensor) and own[0].ndim == 3
        if is_image and capture.survey.input_feature_axis not in (None, 1):
            raise InputError(
                "ACE takes images [N, channels, H, W], but this model reads their channels along another axis. Give "
                "them channels first, to a model that moves the channels itself."
            )
        if mode != "segments" and not is_image:
            raise InputError(f"The {mode} mode is for images.")
        is_row = isinstance(own[0], Tensor) and not is_image
        if groups is not None and (not is_row or segments is not None):
            raise InputError("groups is for rows of a table, and cannot go with segments.")
        if tuple(resolutions) != _RESOLUTIONS and not (is_image and mode == "segments" and segments is None):
            raise InputError("resolutions is for the segments that are cut from images here. Leave it out.")
        few = is_image and mode != "whole"
        others = (
            None if random is None else listed_examples(capture, random, _RANDOM_EXAMPLES if few else _RANDOM_UNITS)
        )
        if others is not None and (not others or getattr(others[0], "shape", None) != getattr(own[0], "shape", None)):
            raise InputError("random must hold examples of the same kind and shape as the class's.")
        kind: Units = Spans()
        if is_image:
            kind = Segments(own + (others or []), () if mode == "whole" else resolutions)
        elif isinstance(own[0], Tensor):
            kind = ColumnGroups(torch.stack(others or own), groups, column_names)
        emphasis = _emphasis(pushes.streams[0]) if few and not callable(clusters) else None
        cutter = Cutter(capture, kind, mode == "fast", segments, emphasis)
        if cutter.fast:
            require_reading_order(capture, torch.stack(own[:4]))
        cut = cutter.cut(own, pushes=pushes)

        points = cutter.for_clustering(cut)
        labels = _clustered(points, clusters, seed)
        centres = cluster_means(points, labels, int(labels.max()) + 1)
        order, labels = (points - centres[labels]).norm(dim=1).argsort(stable=True).cpu(), labels.cpu()
        sizes = labels.bincount().tolist()
        nearest = {number: order[labels[order] == number][:members] for number in range(len(sizes))}
        kept = [
            number
            for number, units in nearest.items()
            if len(units) >= FEWEST_EXAMPLES and (mode == "whole" or is_row or _popular(units, sizes[number], cut))
        ]
        if len(kept) < (2 if others is None else 1):
            raise InputError(f"Too few clusters recur across the {len(own)} examples. Use more, or fewer clusters.")

        random_cut = cutter.cut(others, _RANDOM_UNITS, pushes) if others else None
        contrasts = {str(number): _contrast(nearest[number].tolist(), cut, random_cut) for number in kept}
        (name,) = capture.names
        store = Activations({name: [cut.vectors, random_cut.vectors] if random_cut else [cut.vectors]})
        findings, cavs = weigh_concepts(store, pushes, contrasts, settings)
    ranked, parents = [int(each.concept) for each in findings], _parents(cut, labels, kept)
    names = {number: f"concept {rank}" for rank, number in enumerate(ranked, 1)}
    concepts = []
    for number, finding in zip(ranked, findings, strict=True):
        title, parent = names[number], names.get(parents.get(number, -1))
        concepts.append(
            Extracted(title, number, nearest[number].tolist(), sizes[number], parent, replace(finding, concept=title))
        )
    return ACEResult(
        concepts, torch.stack([cavs[str(number), name] for number in ranked]), target, cutter, cut, centres, seed
    )


def _emphasis(gradients: Gradients) -> Tensor:
    """A weight for each feature: the square of the class's mean gradient, and a little for those that it ignores."""
    squares = torch.cat([vectors for batch in gradients for vectors in batch.values()]).mean(0).square()
    return squares / squares.mean().clamp(min=1e-30) + _LEAST_EMPHASIS


def _contrast(members: list[int], cut: Cut, random_cut: Cut | None) -> Contrast:
    """Against the random examples' units, which follow the class's, or else against the class's other units.

    The units of one example stand or fall together, so the test counts examples.
    """
    examples = cut.units[:, 0].tolist()
    if random_cut is None:
        others = sorted(set(range(len(examples))) - set(members))
    else:
        others = list(range(len(examples), len(examples) + len(random_cut.units)))
        examples += random_cut.units[:, 0].tolist()
    require_examples(len(others), "Beside a concept, the pool of other units")
    inside, outside = (Sample(rows, [examples[row] for row in rows]) for rows in (members, others))
    return Contrast(inside, outside, (shuffled(members), shuffled(others)))


def _clustered(vectors: Tensor, clusters: int | Callable[[Tensor], Any], seed: int) -> Tensor:
    if not callable(clusters):
        k = max(2, min(clusters, len(vectors) // 8))
        return KMeans(k, n_init=3, random_state=seed % 2**32).fit_predict(vectors).long()
    labels = torch.as_tensor(clusters(vectors)).to(vectors.device)
    if labels.shape != (len(vectors),) or labels.is_floating_point() or labels.min() < 0:
        raise InputError(f"clusters must give a whole number, at least 0, for each of the {len(vectors)} units.")
    return labels.unique(return_inverse=True)[1]
