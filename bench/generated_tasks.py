"""Generated tasks with known factors, to keep the default method from being fitted to the built-in tasks.

Usage: python bench/generated_tasks.py develop|report|TASK[,TASK] SEED [SEED ...]

Only the tasks in DEVELOP may be looked at while changing the method. Those in REPORT are for the docs.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from excavate import Excavator

SIDE = 32
COLOURS = np.array([(1, 0.1, 0.1), (0.1, 1, 0.1), (0.2, 0.3, 1), (1, 1, 0.1), (1, 0.1, 1), (0.1, 1, 1)])


@dataclass(frozen=True)
class Factor:
    values: int
    provided: Sequence[int] = ()  # the one concept that is given is on for these values
    kind: str = "nominal"  # in a table, or "ordinal"; in a picture, "shape", "size", "colour" or "frame"
    shares: Sequence[float] | None = None
    matters: bool = True

    @property
    def hidden(self) -> Sequence[int]:
        """The values that discovery should find."""
        sides = (set(self.provided), set(range(self.values)) - set(self.provided))
        given = [side for side in sides if len(side) == 1]
        if not self.provided and self.values == 2:
            return [1] * self.matters
        return [value for value in range(self.values) if {value} not in given] * self.matters


@dataclass(frozen=True)
class Generated:
    factors: Sequence[Factor]
    rule: Callable = lambda v: v.sum(1)  # of the factors that matter
    copied: float = 0.0  # share of the rows in which the second factor follows the first
    wrong_labels: float = 0.0
    rows: int = 6000


def lookup(classes):
    """An arbitrary class for each combination of values."""
    return lambda v: np.random.default_rng(0).integers(classes, size=[8] * v.shape[1])[tuple(v.T)]


HALVES, THIRDS, STEPS = Factor(4, (2, 3)), Factor(6, (3, 4, 5)), Factor(6, (3, 4, 5), "ordinal")
DEVELOP = {
    "table-steps": Generated([STEPS, HALVES]),
    "table-cross-cutting": Generated([HALVES, Factor(3), Factor(2)]),
    "table-correlated": Generated([THIRDS, THIRDS], copied=0.4),
    "table-rare": Generated([Factor(4, (2, 3), shares=(0.45, 0.05, 0.45, 0.05)), HALVES]),
    "table-irrelevant": Generated([HALVES, THIRDS, Factor(3, matters=False)], lambda v: v.prod(1)),
    "table-wrong-labels": Generated([STEPS, Factor(3, (0,))], wrong_labels=0.15),
    "pictures-sum": Generated([Factor(4, (2, 3), "size"), Factor(3, (0,), "shape"), Factor(4, (0, 1), "colour")]),
    "pictures-cross-cutting": Generated([Factor(4, (0, 1), "shape"), Factor(3, (), "colour")]),
}
REPORT = {
    "table-uneven-steps": Generated([Factor(7, (4, 5, 6), "ordinal"), Factor(5, (0, 1), "ordinal")]),
    "table-three-factors": Generated([HALVES, Factor(3, (2,)), STEPS], lambda v: v.sum(1) % 5),
    "table-lookup": Generated([THIRDS, Factor(5, (0, 1)), Factor(2)], lookup(8)),
    "table-rare-cross-cutting": Generated([THIRDS, Factor(2, shares=(0.93, 0.07))], lambda v: v[:, 0] + 6 * v[:, 1]),
    "table-correlated-noisy": Generated([HALVES, HALVES, Factor(3)], copied=0.3, wrong_labels=0.1),
    "pictures-difference": Generated(
        [Factor(6, (0, 1, 2), "colour"), Factor(4, (2, 3), "size")], lambda v: abs(v[:, 0] - v[:, 1])
    ),
    "pictures-irrelevant": Generated(
        [Factor(4, (1, 2), "shape"), Factor(4, (2, 3), "size"), Factor(4, (), "colour", matters=False)]
    ),
    "pictures-frame-noisy": Generated(
        [Factor(3, (2,), "shape"), Factor(4, (0, 1), "colour"), Factor(2, (), "frame")], wrong_labels=0.1
    ),
}


def table(factors, values, random, world):
    """Each value, or each step of a scale, is a direction among 32 noisy, gently bent columns."""
    x = 0.7 * random.normal(size=(len(values), 32))
    for factor, column in zip(factors, values.T, strict=True):
        codes = world.normal(size=(factor.values, 32))
        x += 0.7 * (column - column.mean())[:, None] * codes[0] if factor.kind == "ordinal" else 0.8 * codes[column]
    return 4 * np.tanh(x / 4)


def pictures(factors, values, random, _):
    """One sprite in each, anywhere, on a noisy ground."""
    n = len(values)
    look = dict.fromkeys(("shape", "colour", "frame"), np.zeros(n, int)) | {"size": np.full(n, 2)}
    look |= {factor.kind: column for factor, column in zip(factors, values.T, strict=True)}
    radius = (4 + 1.5 * look["size"])[:, None, None]
    row, column = (np.arange(SIDE) - random.uniform(10, SIDE - 10, (n, 1)) for _ in range(2))
    v, u = row[:, :, None] / radius, column[:, None] / radius
    outlines = [
        np.maximum(abs(u), abs(v)),
        np.hypot(u, v),
        np.maximum(v, 2 * abs(u) - v),
        2 * abs(np.hypot(u, v) - 0.8) + 0.5,
    ]
    ink = ((1 - np.choose(look["shape"][:, None, None], outlines)) * radius + 0.5).clip(0, 1)
    x = ink[:, None] * COLOURS[look["colour"]][:, :, None, None]
    x[look["frame"] == 1, :, :: SIDE - 1] = 0.6
    return (x + 0.08 * random.normal(size=x.shape)).astype(np.float32)


def draw(task, rows, random, seed):
    factors = task.factors
    values = np.stack([random.choice(factor.values, rows, p=factor.shares) for factor in factors], 1)
    copies = random.random(rows) < task.copied
    values[copies, 1] = values[copies, 0]
    render = table if factors[0].kind in ("nominal", "ordinal") else pictures
    columns = list(zip(factors, values.T, strict=True))
    return (
        render(factors, values, random, np.random.default_rng([seed, 1])),
        task.rule(values[:, [factor.matters for factor in factors]]),
        np.stack([np.isin(column, factor.provided) for factor, column in columns if factor.provided], 1),
        np.stack([column == value for factor, column in columns for value in factor.hidden], 1),
    )


def run(task, seed):
    random = np.random.default_rng(seed)
    x, y, concepts, bank = draw(task, task.rows, random, seed)
    y = np.where(random.random(len(y)) < task.wrong_labels, random.permutation(y), y)
    model = Excavator(seed=seed, progress=False).fit(x, y, concepts)
    return model.evaluate(*draw(task, 3000, random, seed), train_bank=bank)


if __name__ == "__main__":
    which, *seeds = sys.argv[1:]
    for name in {"develop": DEVELOP, "report": REPORT}.get(which, which.split(",")):
        for seed in seeds:
            metrics = run((DEVELOP | REPORT)[name], int(seed))
            scores = metrics["task_accuracy"]
            print(
                f"{name:25} {metrics['bank_recovered']} of {metrics['bank_size']} in {len(metrics['discovered'])}, "
                f"accuracy {scores['initial']:.3f} → {scores['final']:.3f} → {scores['intervened_recovered']:.3f}, "
                f"{metrics['seconds']:.0f} s",
                flush=True,
            )
