"""How much of a model a set of concept vectors explains (Yeh et al., 2019 and 2020), for many sets at once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from excavate_cem import Batches, Schedule, train
from excavate_cem.dataflow import Dataflow
from excavate_cem.outputs import Squash, as_columns, find_logits
from excavate_cem.running import borrowed, callers_precision, full_precision, unwrapped

from ..data.identity import row_keys
from ..data.inputs import read_features, read_numbers
from ..data.splits import divide
from ..errors import InputError, as_input_error
from ..seeding import draw_seed

KINDS = ("projection", "variance", "refit")
_VALUES = {"cpu": 1 << 19}  # in one step: what a CPU's cache holds
_REFIT_STEPS, _REFIT_UNITS = 600, 256


@dataclass(frozen=True)
class Split:
    """A model cut in two: its ``features`` on some rows, and the ``head`` that gives logits from them."""

    features: Tensor  # [N, positions, D]
    head: Callable[[Tensor], Tensor]  # takes that layout
    y: Tensor  # class numbers [N], or yes/no outputs [N, K]
    logits: Tensor
    own_head: Any

    def losses(self, logits: Tensor, y: Tensor) -> Tensor:
        """Cross-entropy ``[..., N]``, or ``[..., N, K]`` for yes/no outputs."""
        if y.ndim == 2:
            return functional.softplus(logits * (1 - 2 * y))
        logits = logits.mT  # a softmax over a short last axis is several times slower
        return -logits.log_softmax(-2).gather(-2, y.expand(*logits.shape[:-2], 1, -1))[..., 0, :]

    def right(self, logits: Tensor, y: Tensor) -> Tensor:
        return ((logits > 0) == y if y.ndim == 2 else logits.argmax(-1) == y).float()

    def by_class(self, values: Tensor, y: Tensor) -> Tensor:
        """Sums ``[B, K]`` of ``values`` ``[B, N]`` or ``[B, N, K]``."""
        if y.ndim == 2:
            return values.sum(1)
        return values.new_zeros(len(values), self.logits.shape[1]).index_add_(1, y, values)

    def chance(self, y: Tensor) -> float:
        """The accuracy of always giving the commonest answer."""
        return float(y.mean(0).maximum(1 - y.mean(0)).mean() if y.ndim == 2 else y.bincount().max() / len(y))


def _read_head(head: Any, sample: Tensor) -> tuple[Callable[[Tensor], Tensor], int | None]:
    """A function from the head's input to its logits, and the axis of that input which its weights read."""
    flow, squash = Dataflow([sample]), Squash()
    origin = flow.origin(sample)
    assert origin is not None
    with flow, squash, callers_precision():
        output = head(sample)
    with as_input_error():
        pick = find_logits(output, flow)
    gives_probabilities = squash.gave(pick(output))

    def logits_of(batch: Tensor) -> Tensor:
        with callers_precision(), squash if gives_probabilities else nullcontext():
            picked = pick(head(batch))
        return as_columns(squash.undone(picked) if gives_probabilities else picked, len(batch)).float()

    return logits_of, origin.feature_axis or None


def _feature_axis(shape: torch.Size, traced: int | None, width: int | None) -> int:
    """By what the head reads, then by the vectors' width, then by the documented layouts."""
    axes = [each for each in (traced, *((1, -1) if len(shape) > 3 else (-1, 1))) if each is not None]
    fitting = [axis for axis in axes if width in (None, shape[axis])]
    if not fitting:
        raise InputError(f"The vectors have {width} features, but features has shape {list(shape)}.")
    return fitting[0]


@contextmanager
def split_model(features: Any, head: Any, y: Any, width: int | None = None) -> Iterator[Split]:
    """``width`` is that of the concept vectors: that of the feature axis, or of all of a row."""
    x = read_features(features, "features").detach()
    with ExitStack() as stack:
        stack.enter_context(full_precision())
        like = x
        if isinstance(head, nn.Module):
            head = unwrapped(head)
            stack.enter_context(borrowed(head))
            like = next(head.parameters(), x)
        x = x.to(like.device)
        try:
            with torch.no_grad():
                logits_of, traced = _read_head(head, x[:2].to(like.dtype, copy=True))
                is_flat = width == x[0].numel()
                axis = -1 if is_flat else _feature_axis(x.shape, traced, width)
                moved = x.movedim(axis, -1)

                def run(batch: Tensor) -> Tensor:
                    batch = batch.reshape(-1, *moved.shape[1:]).movedim(-1, axis).to(like.dtype).contiguous()
                    return logits_of(batch)

                rows = moved.reshape(len(x), 1, -1) if is_flat else moved.reshape(len(x), -1, moved.shape[-1])
                logits = torch.cat([run(part) for part in rows.split(1024)])
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The head cannot take features of shape {list(x.shape)}: {error}") from error
        yield Split(rows, run, _labels(y, logits), logits, head if x.ndim == 2 else None)


def _labels(y: Any, logits: Tensor) -> Tensor:
    if logits.ndim != 2 or not logits.isfinite().all():
        raise InputError(f"The head must give finite logits [N, classes], but gives {list(logits.shape)}.")
    (N, K), single = logits.shape, logits.shape[1] == 1
    labels = ((logits > 0) if single else logits.argmax(1)) if y is None else read_numbers(y, "y")
    labels = labels.to(logits).view(N, -1) if labels.ndim and len(labels) == N else labels.new_empty(0, 0)
    if labels.shape[1] == K and ((labels == 0) | (labels == 1)).all():
        return labels
    if labels.shape[1] != 1 or single or not ((labels >= 0) & (labels < K) & (labels % 1 == 0)).all():
        raise InputError(
            f"y must hold a class from 0 to {max(K - 1, 1)} for each of the {N} rows, or be [{N}, {K}] of 1 and 0."
        )
    return labels[:, 0].long()


def _gives_logits(head: nn.Module, sample: Tensor, logits: Tensor) -> bool:
    """Whether it returns them just as they are."""
    output = head(sample)
    return isinstance(output, Tensor) and output.shape == logits.shape and torch.allclose(output, logits, 1e-3, 1e-4)


def coefficients(vectors: Tensor, coalitions: Tensor) -> Tensor:
    """``[B, M, M]``: turns inner products with all unit ``vectors`` into a projection on each coalition's span."""
    exact = vectors.cpu().double()
    gram, members = exact @ exact.T, coalitions.cpu().double()
    masks = members[:, None] * members[..., None]
    if torch.linalg.eigvalsh(gram)[0] > 1e-6:
        return (torch.linalg.inv(gram * masks + torch.diag_embed(1 - members)) * masks).to(vectors)
    return torch.linalg.pinv(gram * masks, atol=1e-7, hermitian=True).to(vectors)  # dependent vectors count once


class Game:
    """Gives each coalition of concepts its completeness, shared out among the classes."""

    def __init__(self, split: Split, vectors: Tensor, kind: str) -> None:
        if kind not in KINDS:
            raise InputError(f"Unknown kind {kind!r}. Choose {', '.join(KINDS)}.")
        self.split, self.kind, self.vectors = (
            split,
            kind,
            functional.normalize(vectors.to(split.features), dim=1, eps=1e-30),
        )
        self.scores, self.rows = split.features @ self.vectors.T, torch.arange(len(split.y), device=split.y.device)
        self.head, self.directions, self.origin, self.whole = (
            split.head,
            self.vectors,
            self.vectors.new_zeros(()),
            split.features,
        )
        if kind == "refit":
            self._refit()
        else:
            self._fold()
        self.y = split.y[self.rows]
        with torch.no_grad():
            nothing = self._badness(self._logits(torch.zeros_like(self.vectors[None, :, 0], dtype=torch.bool)))
            own = self._badness(split.logits[None, self.rows]) * (kind != "variance")
        if kind == "refit":
            counts = split.by_class(torch.ones_like(self.y[None], dtype=torch.float32), self.y)
            nothing = counts * (1 - split.chance(self.y))
        self.nothing, self.gap = nothing, float((nothing - own).sum())
        if not self.gap > 1e-6 * float(nothing.sum()):
            raise InputError("The model does no better on these rows than with no features. Check that y matches them.")

    def _fold(self) -> None:
        """Where the head starts with a linear map, apply that to the few vectors and not to every projection."""
        head, x = self.split.own_head, self.split.features
        first, rest = (head[0], head[1:]) if type(head) is nn.Sequential and len(head) > 1 else (head, nn.Identity())
        if head is None or x.dtype != next(getattr(head, "parameters", lambda: iter(()))(), x).dtype:
            return
        with torch.no_grad():
            if type(first) is not nn.Linear or not _gives_logits(head, x[:2, 0], self.split.logits[:2]):
                first, rest, sample = self.split.head, nn.Identity(), x[:256]
                mixed = torch.cat([sample @ self.vectors.T @ self.vectors, -sample])[:, 0].split(len(sample))
                a, b, both, zero = (first(each[:, None]) for each in (*mixed, mixed[0] + mixed[1], 0 * mixed[0]))
                if (a + b - both - zero).abs().max() > 1e-5 * (a.abs().max() + b.abs().max()):
                    return
            reach = x.norm(dim=2).mean()  # at the features' own scale, so that the bias does not swamp it
            self.origin = first(torch.zeros_like(x[:1])).flatten()
            self.directions = (first(reach * self.vectors[:, None]).flatten(1) - self.origin) / reach
            self.whole, self.head = first(x).view(len(x), 1, -1), lambda batch: rest(batch[:, 0])

    def _refit(self) -> None:
        """Learn the map from concept scores back to features, on two thirds of the rows and any coalition."""
        split, (M, D) = self.split, self.vectors.shape
        parts = divide(row_keys(split.features), 1 / 3, draw_seed(torch.device("cpu")))
        fit, self.rows = (part.to(split.y.device) for part in parts)
        if len(fit) < 10 or not len(self.rows):
            raise InputError(f"Refitting needs at least 15 rows, and got {len(split.y)}.")
        self.scores = (self.scores - self.scores.mean((0, 1))) / self.scores.std((0, 1)).clamp(min=1e-12)
        self.decoder = nn.Sequential(nn.Linear(M, _REFIT_UNITS), nn.ReLU(), nn.Linear(_REFIT_UNITS, D)).to(
            split.y.device
        )
        self.origin, self.spread = split.features.mean((0, 1)), split.features.std((0, 1))

        def loss(_: nn.Module, scores: Tensor, y: Tensor) -> Tensor:
            share = 2 * torch.rand_like(scores[:, :1, :1])  # half of the rows keep every concept
            return split.losses(self._decoded(scores * (torch.rand_like(scores[:, :1]) < share)), y).mean()

        batches = Batches([self.scores, split.y], 128, split.y.device, shuffle=True, rows=fit)
        epochs = min(-(-_REFIT_STEPS // len(batches)), 150)
        train(self.decoder, batches, loss, Schedule(epochs, 128, 1e-2, weight_decay=0.05, one_cycle=True))

    def _decoded(self, scores: Tensor) -> Tensor:
        return self.split.head(self.origin + self.spread * self.decoder(scores))

    def _logits(self, coalitions: Tensor) -> Tensor:
        """``[B, N, K]``: from the projection, from what it leaves, or from the refitted map."""
        B, parts = len(coalitions), []
        maps = None if self.kind == "refit" else coefficients(self.vectors, coalitions) @ self.directions
        for rows in self.rows.split(max(1, self._budget // (B * self.whole[0].numel()))):
            scores = self.scores[rows]
            if maps is None:
                logits = self._decoded((scores * coalitions[:, None, None]).flatten(0, 1))
            else:
                projected = (scores.flatten(0, 1) @ maps).view(B, len(rows), -1, maps.shape[2])
                seen = self.whole[rows] - projected if self.kind == "variance" else projected.add_(self.origin)
                logits = self.head(seen.flatten(0, 1))
            parts.append(logits.view(B, len(rows), -1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    @property
    def _budget(self) -> int:
        return _VALUES.get(self.vectors.device.type, 1 << 26)

    def _badness(self, logits: Tensor) -> Tensor:
        if self.kind == "variance":
            squares = (logits - logits.mean(1, keepdim=True)).square()
            return self.split.by_class(squares if self.y.ndim == 2 else squares.sum(2), self.y)
        values = 1 - self.split.right(logits, self.y) if self.kind == "refit" else self.split.losses(logits, self.y)
        return self.split.by_class(values, self.y)

    @torch.no_grad()
    def __call__(self, coalitions: Tensor) -> Tensor:
        """``[B, K]``, whose sum over the classes is each coalition's completeness. The empty one's is 0."""
        coalitions = coalitions.to(self.vectors.device)
        size = max(1, self._budget // (len(self.rows) * self.whole[0].numel()))
        badness = torch.cat([self._badness(self._logits(part)) for part in coalitions.split(size)])
        return ((self.nothing - badness) / self.gap * coalitions.any(1, keepdim=True)).cpu().double()

    @torch.no_grad()
    def accuracies(self) -> tuple[float, float, float]:
        """From the concepts, of the model, and by chance."""
        game = Game(self.split, self.vectors, "projection") if self.kind == "variance" else self
        logits = game._logits(torch.ones_like(self.vectors[None, :, 0], dtype=torch.bool))[0]
        ours, theirs = (float(self.split.right(each, self.y).mean()) for each in (logits, self.split.logits[self.rows]))
        return ours, theirs, self.split.chance(self.y)
