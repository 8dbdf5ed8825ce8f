"""Run under torchrun: the sharded kernels must give the one-process answers, and both methods one model."""

from contextlib import ExitStack

import numpy as np
import torch

from excavate import Excavator
from excavate.runs.processes import joined
from excavate_kernels import KMeans, agreement_matrix, kmeans_sweep, sharded_rows, silhouette_samples, silhouette_score

job = ExitStack()
shards, random = job.enter_context(joined("cpu")), np.random.default_rng(0)
x = (random.normal(size=(900, 5)) + 4 * random.integers(3, size=(900, 1))).astype(np.float32)
x = x[x[:, 0].argsort()] + 100  # so that the shards differ, and one lacks a cluster
own, weights = slice(0, 200) if shards.rank == 0 else slice(200, None), random.random(900)

for options in ({"init": x[::150]}, {"init": np.vstack([x[:5], x[:1] + 50])}, {"random_state": 0, "n_init": 3}):
    whole = KMeans(6, **options).fit(x, sample_weight=weights)
    with sharded_rows():
        part = KMeans(6, **options).fit(x[own], sample_weight=weights[own])
        samples, score = (f(x[own], part.labels_) for f in (silhouette_samples, silhouette_score))
    assert np.array_equal(part.labels_, whole.labels_[own])
    np.testing.assert_allclose(part.cluster_centers_, whole.cluster_centers_, atol=1e-4)
    np.testing.assert_allclose(part.inertia_, whole.inertia_, rtol=1e-4)
    np.testing.assert_allclose(samples, silhouette_samples(x, whole.labels_)[own], atol=1e-4)
    np.testing.assert_allclose(score, silhouette_score(x, whole.labels_), atol=1e-5)

states = random.choice([0, 1, np.nan], (900, 7))
with sharded_rows():
    agreements, (sweep,) = (
        agreement_matrix(states[own], states[own]),
        kmeans_sweep([x[own]], [2, 3], silhouette_rows=None),
    )
assert np.array_equal(agreements, agreement_matrix(states, states))
np.testing.assert_allclose(sweep.silhouette, kmeans_sweep([x], [2, 3], silhouette_rows=None)[0].silhouette, atol=1e-4)

values = random.integers(4, size=(1501, 2))
bank = (values[:, :, None] == np.arange(4)).reshape(-1, 8)
table = bank @ random.normal(size=(8, 24)) + 0.6 * random.normal(size=(1501, 24))
for method, options, least in (("split", {}, 8), ("paper", {"max_concepts": 2, "clusters": 3, "batch_size": 64}, 1)):
    model = Excavator(method, device="cpu", distributed=True, progress=False, epochs=8, **options)
    metrics = model.fit(table, values.sum(1), values > 1).evaluate(table, values.sum(1), bank=bank)
    assert metrics["bank_recovered"] >= least
    assert torch.equal(*shards.in_turn(torch.tensor(model.predict_concepts(table))))
job.close()
