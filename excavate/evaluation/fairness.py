"""Which test rows may be scored."""

import torch
from torch import Tensor

from ..data.splits import Seen, are_few
from ..errors import note


def fair_rows(keys: Tensor, seen: Seen | None, notes: list[str]) -> tuple[Tensor, list[str]]:
    """Marks the test rows whose inputs the run has not used. Also gives ``notes`` with what it left out, and warns."""
    scored, notes = torch.ones(len(keys), dtype=torch.bool), list(notes)
    if seen is not None and are_few(seen.trained):
        count = len(seen.trained)
        notes.append(f"There are only {count} different inputs, so the scores say how well the model knows those")
    elif seen is not None:
        untrained = ~seen.among(keys, seen.trained)
        scored = untrained & ~seen.among(keys, seen.validation)
        if not untrained.any():
            notes.append(f"All {len(keys):,} rows repeat the input of a training row, so there are no test scores")
        elif not scored.any():
            scored = untrained
            notes.append("The scores are of the validation rows, which also confirmed the concepts")
        if scored.any() and not scored.all():
            notes.append(
                f"{int((~scored).sum()):,} of the {len(keys):,} test rows repeat the input of a training or validation "
                "row, and are left out of the scores"
            )
    for line in notes:
        note(line)
    return scored, notes
