"""EDUCE (Bouchacourt and Denoyer, 2019): a text classifier that sees only which of its concepts are present."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .model import intervene

SHORTEST = 3  # words in an excerpt, unless the text has fewer
_ABSENT = -1e4
_RATES = (0.1, 0.35)  # the shares of texts between which a concept may be present at no cost


class EDUCEOutput(NamedTuple):
    task_logits: Tensor  # [N, classes]
    concept_logits: Tensor  # [N, C]: the score of each concept's excerpt, which is present above 0
    excerpts: Tensor  # [N, C, 2]: its first word, and one past its last


class EDUCE(nn.Module):
    """Each concept picks the excerpt that it scores highest, and is present if that score is positive.

    A score depends on the excerpt's own words alone, provided that each word's vector does. The
    class is a linear function of the presence bits.
    """

    centre: Tensor

    def __init__(self, width: int, n_concepts: int, n_classes: int, *, longest: int = 4, hidden: int = 128) -> None:
        super().__init__()
        if min(width, n_concepts, n_classes, hidden) < 1 or longest < SHORTEST:
            raise ValueError(f"EDUCE needs sizes of at least 1, and excerpts of at least {SHORTEST} words.")
        self.longest = longest
        self.words = nn.Sequential(nn.Linear(width, hidden, bias=False), nn.Dropout(0.3))
        self.phrases = nn.Sequential(nn.Linear(SHORTEST * hidden, hidden), nn.ReLU())
        self.scorer = nn.Linear(hidden, n_concepts, bias=False)
        self.thresholds = nn.Parameter(torch.full((n_concepts,), 1.0))
        self.namer = nn.Linear(width, n_concepts)  # the concept classifier
        self.predictor = nn.Linear(n_concepts, n_classes)
        self.register_buffer("centre", torch.zeros(width))  # set it to the mean word, where vectors share a direction
        with torch.no_grad():  # each concept starts as evidence for one class, so that none is idle
            self.predictor.weight.copy_(2 * torch.eye(n_classes)[torch.arange(n_concepts) % n_classes].T)

    def centred(self, words: Tensor, lengths: Tensor) -> Tensor:
        real = torch.arange(words.shape[1], device=words.device) < lengths[:, None]
        return torch.addcmul(words, real[..., None].to(words.dtype), self.centre, value=-1)

    def phrase_features(self, words: Tensor) -> Tensor:
        """``[N, phrases, hidden]``: one for each run of three words."""
        each = functional.pad(self.words(words), (0, 0, 0, max(0, SHORTEST - words.shape[1])))
        count = each.shape[1] - SHORTEST + 1
        features: Tensor = self.phrases(torch.cat([each[:, i : i + count] for i in range(SHORTEST)], 2))
        return features

    def _scores(self, words: Tensor, lengths: Tensor) -> Tensor:
        """``[N, C, excerpt length, first word]``."""
        phrases = self.scorer(self.phrase_features(words)).mT
        extra = torch.arange(self.longest - SHORTEST + 1, device=words.device)[:, None]
        sums = _running_sums(phrases, len(extra))
        ends = torch.arange(phrases.shape[2], device=words.device) + extra + SHORTEST
        fits = ends <= (lengths.clamp(min=SHORTEST) * (lengths > 0))[:, None, None, None]
        return (sums * (extra + 1).rsqrt() - self.thresholds[:, None, None]).masked_fill(~fits, _ABSENT)

    def forward(self, words: Tensor, lengths: Tensor, interventions: Tensor | None = None) -> EDUCEOutput:
        """``words`` ``[N, T, width]`` is zero past each text's length. ``interventions`` are 1, 0 or NaN."""
        scores = self._scores(self.centred(words, lengths), lengths)
        best = scores.flatten(2).max(2)
        first, extra = best.indices % scores.shape[3], best.indices // scores.shape[3]
        excerpts = torch.stack([first, (first + extra + SHORTEST).minimum(lengths[:, None])], 2)
        return EDUCEOutput(
            self.predictor(intervene((best.values > 0).to(words.dtype), interventions)), best.values, excerpts
        )

    def loss(self, words: Tensor, lengths: Tensor, y: Tensor, concept_weight: float, sparsity_weight: float) -> Tensor:
        """The task's loss on sampled bits, and the concept classifier's on the excerpts that are present."""
        words = self.centred(words, lengths)
        scores = self._scores(words, lengths).flatten(2).float()
        p = scores.amax(2).sigmoid()
        bits = p + (torch.bernoulli(p) - p).detach()  # straight through
        # The classifier is linear in the mean word, so its loss on every excerpt is cheap, and no sampling is needed.
        by_word = functional.pad(self.namer(words).mT.float(), (0, max(0, SHORTEST - words.shape[1])))
        sizes = torch.arange(SHORTEST, self.longest + 1, device=words.device)[:, None]
        named = _running_sums(by_word, self.longest)[:, :, SHORTEST - 1 :, : by_word.shape[2] - SHORTEST + 1] / sizes
        mistaken = -(scores.softmax(2) * named.flatten(2).log_softmax(1)).sum(2)
        # Detached, or the cheapest way to be told apart would be to leave one concept that is always present.
        concept_loss = (p.detach() * mistaken).sum() / p.detach().sum().clamp(min=1)
        # Only outside a range, since a cost on every presence leaves half of the concepts dead.
        rates = p.mean(0)
        crowding = (rates - rates.clamp(*_RATES)).abs().mean()
        task_loss = functional.cross_entropy(self.predictor(bits).float(), y)
        return task_loss + concept_weight * concept_loss + sparsity_weight * crowding


def _running_sums(values: Tensor, most: int) -> Tensor:
    """``[..., most, T]``: the sums of 1 to ``most`` values from each place on."""
    padded, sums = functional.pad(values, (0, most - 1)), [values]
    for shift in range(1, most):
        sums.append(sums[-1] + padded[..., shift : shift + values.shape[-1]])
    return torch.stack(sums, -2)
