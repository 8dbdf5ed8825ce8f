"""Runs each costly stage once, and keeps its outcome so that a killed run can go on from there.

A resumed run goes through the same code again. A stage that is on disk returns its outcome and the
random state that followed it, so all that comes after is as it would have been.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError
from .files import as_json, as_safetensors, checksum, write_whole
from .progress import Progress

Report = Callable[[float], None]  # takes the share of a stage that is done
Outcome = tuple[Mapping[str, Tensor], Any]  # tensors, and anything that JSON holds


def digest(*parts: Any) -> str:
    """Of tensors, and of anything else by its ``repr``."""
    hashed = hashlib.sha256()
    for part in parts:
        is_tensor = isinstance(part, Tensor)
        hashed.update(
            part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() if is_tensor else repr(part).encode()
        )
    return hashed.hexdigest()[:16]


class Journal:
    """With no ``folder``, it only shows progress. ``job`` holds digests of all that the outcomes depend on."""

    def __init__(
        self, progress: Progress, device: torch.device, folder: Path | None = None, job: dict[str, str] | None = None
    ) -> None:
        self.progress, self.device, self.folder, self.job = progress, device, folder, job or {}
        self._count = 0
        self.earlier_seconds = 0.0  # that the recalled stages took

    def stage(self, title: str, run: Callable[[Report], Outcome]) -> Outcome:
        self._count += 1
        path = self.folder and self.folder / f"stage-{self._count:03}.json"
        if path and path.exists():
            return self._recall(path, title)
        with self.progress.stage(title) as report:
            tensors, facts = run(report)
        if path:
            random = {"random state.cpu": torch.get_rng_state()}
            if self.device.type == "cuda":
                random["random state.cuda"] = torch.cuda.get_rng_state(self.device)
            content = as_safetensors({**tensors, **random})
            entry = {"job": self.job, "timing": self.progress.stages[-1], "facts": facts, "checksum": checksum(content)}
            write_whole(path.with_suffix(".safetensors"), content)
            write_whole(path, as_json(entry))
        return tensors, facts

    def _recall(self, path: Path, title: str) -> Outcome:
        damaged = f"{path.with_suffix('')}.* is damaged. Delete those two files to redo that stage, or start again."
        try:
            entry, content = json.loads(path.read_bytes()), path.with_suffix(".safetensors").read_bytes()
            changed = [part for part, value in self.job.items() if entry["job"][part] != value]
            intact, (done, seconds) = entry["checksum"] == checksum(content), entry["timing"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(damaged) from error
        if changed or done != title:
            raise InputError(
                f"The stages in {path.parent} were run with other {' and '.join(changed) or 'code'}. Resume with the "
                "same, or start again with --overwrite."
            )
        if not intact:
            raise InputError(damaged)
        tensors = safetensors.torch.load(content)
        torch.set_rng_state(tensors.pop("random state.cpu"))
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(tensors.pop("random state.cuda"), self.device)
        self.progress.stages.append((title, seconds))
        self.earlier_seconds += seconds
        self.progress.console.print(f"{title}: done earlier")
        return tensors, entry["facts"]
