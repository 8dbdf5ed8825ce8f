"""Sums of digits, from MNIST or from scikit-learn's small images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .mnist import read_mnist
from .splits import shuffled_parts
from .task import Split, Task


@dataclass(frozen=True)
class DigitPool:
    """The images from which one split's examples are drawn."""

    images: np.ndarray
    digits: np.ndarray
    brightest: int
    examples: int

    def draw(self, digits: Sequence[int], places: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Images with one digit in each channel, drawn with replacement, and those digits' values."""
        rows = random.choice(np.flatnonzero(np.isin(self.digits, digits)), (self.examples, places))
        return np.divide(self.images[rows], self.brightest, dtype=np.float32), self.digits[rows].astype(np.int64)


Pools = tuple[DigitPool, DigitPool | None, DigitPool]  # train, validation, test


def small_digit_pools(_: Path | None, random: np.random.Generator) -> Pools:
    from sklearn.datasets import load_digits

    data = load_digits()
    parts = shuffled_parts(len(data.target), [1300], random)
    train, test = (DigitPool(data.images[rows], data.target[rows], 16, 5000) for rows in parts)
    return train, None, test


def mnist_pools(data: Path | None, random: np.random.Generator) -> Pools:
    """As in Appendix C.1 of the paper."""
    (images, digits), test = (read_mnist(data, part) for part in ("train", "t10k"))
    fit, held = shuffled_parts(len(digits), [len(digits) * 4 // 5], random)
    return (
        DigitPool(images[fit], digits[fit], 255, 10_000),
        DigitPool(images[held], digits[held], 255, 2_000),
        DigitPool(*test, 255, 10_000),
    )


def addition_task(
    pools: Callable[[Path | None, np.random.Generator], Pools], data: Path | None, random: np.random.Generator
) -> Task:
    """Two digits from 0 to 6. The label is their sum, and we are told only whether each is above 3."""
    digits, places = range(7), ("first digit", "second digit")

    def split(pool: DigitPool) -> Split:
        x, values = pool.draw(digits, len(places), random)
        bank = (values[:, :, None] == digits).reshape(len(x), -1)
        return Split(x, values.sum(1), (values > 3).astype(np.float32), bank.astype(np.float32))

    train, validation, test = pools(data, random)
    return Task(
        split(train),
        split(validation) if validation else None,
        split(test),
        [f"{place} > 3" for place in places],
        [f"{place} is {digit}" for place in places for digit in digits],
    )
