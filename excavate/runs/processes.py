"""Several processes on one job, as ``torchrun`` starts them. The first leads, and alone touches the run folder."""

import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

from torch import distributed

from excavate_kernels.shards import ALONE, Shards

from ..errors import InputError
from .devices import choose_device

_LOST = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe", re.IGNORECASE)


@contextmanager
def joined(device: str, patience: timedelta = timedelta(minutes=30)) -> Iterator[Shards]:
    """This process's place, if it is one of several. A process that dies is noticed at once, a silent one in time."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield ALONE
        return
    place = choose_device(device, distributed=True)
    # Imported later, it would keep the group as a default argument. The group's threads would then outlive the
    # interpreter, and now and then abort the process at exit.
    import_module("torch.distributed.nn")
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if place.type == "cuda" else "gloo", timeout=patience)
        yield Shards.of_world()
        distributed.barrier()
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and not _LOST.search(str(error)):
            raise
        raise InputError(
            f"Another process of this job has stopped or cannot be reached ({str(error).splitlines()[0][-160:]}). "
            "Finished stages are kept: repeat the command with --resume."
        ) from error
    finally:
        if distributed.is_initialized():
            gc.collect()  # finished DistributedDataParallel modules hold the group too
            distributed.destroy_process_group()


def from_leader[T](shards: Shards, work: Callable[[], T]) -> T:
    """Only the leader does the work. All get its result, or its error."""
    if shards.size == 1:
        return work()
    parcel: list[Any] = [None, None]
    if shards.rank == 0:
        try:
            parcel[0] = work()
        except InputError as error:
            parcel[1] = error
    distributed.broadcast_object_list(parcel, 0)
    if parcel[1] is not None:
        raise parcel[1]
    result: T = parcel[0]
    return result


def from_all[T](shards: Shards, own: T) -> list[T]:
    everyone = [own] * shards.size
    if shards.size > 1:
        distributed.all_gather_object(everyone, own)
    return everyone
