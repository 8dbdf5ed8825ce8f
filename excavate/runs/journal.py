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

from excavate_kernels.shards import ALONE, Shards

from ..errors import InputError
from .files import as_json, as_safetensors, checksum, write_whole
from .processes import from_leader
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
        self,
        progress: Progress,
        device: torch.device,
        folder: Path | None = None,
        job: dict[str, str] | None = None,
        shards: Shards = ALONE,
    ) -> None:
        self.progress, self.device, self.folder, self.job = progress, device, folder, job or {}
        self.shards, self._count = shards, 0
        self.earlier_seconds = 0.0  # that the recalled stages took

    def stage(self, title: str, run: Callable[[Report], Outcome], *, together: bool = False) -> Outcome:
        """Of several processes, the leader runs it and sends the outcome, unless they all work on it ``together``."""
        self._count += 1
        path = self.folder and self.folder / f"stage-{self._count:03}.json"
        if earlier := from_leader(self.shards, lambda: self._recall(path, title) if path and path.exists() else None):
            return self._resumed(title, *earlier)
        outcome: Outcome = {}, None
        with self.progress.stage(title) as report:
            if together or self.shards.rank == 0:
                outcome = run(report)
        if not path and self.shards.size == 1:
            return outcome

        def kept() -> tuple[bytes, Any]:
            random = {"random state.cpu": torch.get_rng_state()}
            if self.device.type == "cuda":
                random["random state.cuda"] = torch.cuda.get_rng_state(self.device)
            content, facts = as_safetensors({**outcome[0], **random}), outcome[1]
            if path:
                entry = {"job": self.job, "timing": self.progress.stages[-1], "facts": facts}
                write_whole(path.with_suffix(".safetensors"), content)
                write_whole(path, as_json(entry | {"checksum": checksum(content)}))
            return content, facts

        content, facts = from_leader(self.shards, kept)
        return outcome if self.shards.rank == 0 else (self._opened(content), facts)

    def _opened(self, content: bytes) -> dict[str, Tensor]:
        tensors = safetensors.torch.load(content)
        torch.set_rng_state(tensors.pop("random state.cpu"))
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(tensors.pop("random state.cuda"), self.device)
        return tensors

    def _resumed(self, title: str, content: bytes, facts: Any, seconds: float) -> Outcome:
        self.progress.stages.append((title, seconds))
        self.earlier_seconds += seconds
        self.progress.console.print(f"{title}: done earlier")
        return self._opened(content), facts

    def _recall(self, path: Path, title: str) -> tuple[bytes, Any, float]:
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
        return content, entry["facts"], seconds
