"""EDUCE on CEBaB's positive and negative reviews, beside unconstrained classifiers.

Usage: python bench/educe_reviews.py cebab.csv SEED [SEED ...]    (examples/cebab.py writes the table)
"""

import sys
import time

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegressionCV
from torch import nn
from torch.nn import functional

from excavate import Educer
from excavate.runs.educer import TextBatches
from excavate_cem import EDUCE, Schedule, train


class Unconstrained(nn.Module):
    """EDUCE's own word vectors and phrase layer, pooled over the whole text and read directly."""

    def __init__(self, fitted):
        super().__init__()
        self.trunk, self.head = EDUCE(len(fitted.centre), 1, 2), nn.Linear(2 * fitted.scorer.in_features, 2)
        self.trunk.centre.copy_(fitted.centre)

    def forward(self, words, lengths):
        phrases = self.trunk.phrase_features(self.trunk.centred(words, lengths))
        counts = (lengths[:, None] - 2).clamp(min=1)
        phrases = phrases * (torch.arange(phrases.shape[1]) < counts)[..., None]
        return self.head(torch.cat([phrases.amax(1), phrases.sum(1) / counts], 1))


def unconstrained(educer, fit, test, seed):
    """Its accuracy, and the seconds that the same epochs take."""
    torch.manual_seed(seed)
    net, settings = Unconstrained(educer.model_), educer.settings
    batches = TextBatches(*fit, settings.batch_size)
    schedule = Schedule(
        educer.record_["epochs"], settings.batch_size, settings.learning_rate, settings.weight_decay, True
    )
    start = time.perf_counter()
    train(net, batches, lambda net, words, lengths, y: functional.cross_entropy(net(words, lengths), y), schedule)
    seconds, (worded, y) = time.perf_counter() - start, test
    return float((net(*worded.batch(list(range(len(y))))).argmax(1) == y).float().mean()), seconds


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1]).dropna(subset="sentiment")
    parts = [table[table.split == split] for split in ("train", "test")]
    texts, labels = [list(part.description) for part in parts], [part.sentiment == "positive" for part in parts]
    words = Educer(device="cpu").words
    encoded = [(words.encode(x), torch.tensor(y.to_numpy()).long()) for x, y in zip(texts, labels, strict=True)]
    x, test_x = map(words.encoder.encode, texts)
    whole = LogisticRegressionCV(Cs=5, cv=3, max_iter=500).fit(x, labels[0]).score(test_x, labels[1])
    print(f"A linear classifier on the encoder's features of whole texts: {whole:.3f}")
    for seed in map(int, sys.argv[2:]):
        educer = Educer(device="cpu", seed=seed, progress=False).fit(texts[0], labels[0])
        metrics, (accuracy, seconds) = educer.evaluate(texts[1], labels[1]), unconstrained(educer, *encoded, seed)
        print(
            f"seed {seed}: EDUCE {metrics['task_accuracy']['final']:.3f}, unconstrained {accuracy:.3f}, excerpts named "
            f"{metrics['excerpt_accuracy']:.3f}, time {metrics['stages'][-1]['seconds'] / seconds:.2f} times as long",
            flush=True,
        )
