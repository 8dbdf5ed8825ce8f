"""Takes the plainest factor, subtracts it, and looks again at what is left.

A network that adds up its factors has their partial sums as its tightest clusters. Each factor that
is subtracted uncovers the next, until the sums fall apart.
"""

from torch import Tensor

from .candidates import Partition
from .description import row_costs, shared_cost
from .finder import Candidates, Finder

TANGLED = 0.15  # nats per row of the label that are left unexplained
_MOST_PEELS = 8


def peel(finder: Finder, first: Candidates, y: Tensor, *, coarse: bool) -> tuple[list[Partition], Candidates]:
    """The factors in the order taken, and the ``first`` candidates with all that came to light.

    Args:
        coarse: Prefer few clusters to tight ones, since the combinations of two factors are tighter than either.
    """
    known: list[Partition] = []
    options = {rows: list(each) for rows, each in first.items()}
    for _ in range(_MOST_PEELS):
        # A factor that cuts across a parent would otherwise be taken from one side only.
        roots = finder.cross_cutting(known, by_cell=True)
        plainest = _plainest(finder, roots, known, coarse)
        if plainest is None:
            free = [rows for rows in finder.searched if rows in first and all(p.set is not rows for p in known)]
            found = finder.subconcepts(free, known) if known else first
            if known:
                options |= {rows: options[rows] + each for rows, each in found.items()}
            plainest = _plainest(finder, [p for each in found.values() for p in each], known, coarse)
        if roots and (plainest is None or plainest in roots):
            options[roots[0].set] = roots
        if plainest is None:
            break
        known.append(plainest)
        if row_costs(finder.cells(known), y).mean() < TANGLED / 2:
            break
    return known, options


def _plainest(finder: Finder, options: list[Partition], known: list[Partition], coarse: bool) -> Partition | None:
    """Of the clusterings that stand apart, the tightest that says least about the known concepts."""
    cells = finder.cells(known)

    def plainness(p: Partition) -> float:
        return p.tightness / (p.k - 1 if coarse else 1) - 2 * float(shared_cost(cells, p.set.rows, p.labels[None]))

    apart = finder.not_determined([p for p in options if p.separated and not p.doubtful], known)
    return max(apart, key=plainness, default=None)
