"""Process groups, collectives and sharding under torchrun. All of them also work in a single process."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from common.base.errors import InputError
from common.base.output_directory import OutputDirectory, create_timestamped_directory
from common.base.resources import get_memory_limit

# One rank may load or score for hours while another waits. A crashed rank is detected without this timeout.
COLLECTIVE_TIMEOUT = timedelta(days=1)

# A Gloo group for control messages, so that exchanging them never synchronises with a GPU.
_host_group: Any = None


def join_ranks() -> None:
    """Join torchrun's process group and select this rank's GPU. Only the main process continues to log."""
    global _host_group
    if not dist.is_torchelastic_launched():
        raise InputError("A multi_gpu config needs torchrun instead of python: torchrun --nproc_per_node 2 -m ...")
    rank_count, gpu_count = get_local_world_size(), torch.cuda.device_count()
    if 0 < gpu_count < rank_count:
        raise InputError(f"nproc_per_node: got {rank_count} ranks for {gpu_count} GPUs. Start one rank per GPU.")
    # In a Slurm job on several nodes, Ignite would treat Slurm's tasks as the ranks, and reject torchrun's.
    slurm_job = {name: os.environ.pop(name) for name in os.environ.keys() & {"SLURM_JOB_ID"}}
    idist.initialize("nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo")
    os.environ.update(slurm_job)
    _host_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    logging.getLogger("semiseg").addFilter(lambda _: is_main_process())  # A filter outlasts the bundle's logging.conf.


def leave_ranks() -> None:
    """Wait for all ranks, then destroy the process group that `join_ranks` created."""
    global _host_group
    barrier()
    _host_group = None
    idist.finalize()


def get_world_size() -> int:
    return 1 if _host_group is None else idist.get_world_size()


def get_rank() -> int:
    return 0 if _host_group is None else idist.get_rank()


def is_main_process() -> bool:
    return get_rank() == 0


def get_local_world_size() -> int:
    """Return the number of ranks that use this machine's memory and CPUs."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_rank_memory_limit() -> int:
    """Return this rank's fraction of the job's memory limit, in bytes."""
    return get_memory_limit() // get_local_world_size()


def check_launch(device: torch.device) -> None:
    """Raise `InputError` if every rank would do all the work, or if `device` is not this rank's device."""
    is_torchrun = dist.is_available() and dist.is_torchelastic_launched()
    if _host_group is None and is_torchrun and os.environ["WORLD_SIZE"] != "1":
        raise InputError(
            "Under torchrun, --config_file also needs the bundle's multi_gpu_train.yaml, or for evaluation and "
            "prediction its multi_gpu_evaluate.yaml."
        )
    if _host_group is not None and device != idist.device():
        raise InputError(f"device: expected {idist.device()} under torchrun, got {device}. Use CUDA_VISIBLE_DEVICES.")


def get_global_index(local_index: int) -> int:
    """Return the index of this rank's item `local_index` in a sequence that is sharded round-robin."""
    return local_index * get_world_size() + get_rank()


def get_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's shard of `items`. Ignite's sampler would repeat items to equalise the shards."""
    return items[get_rank() :: get_world_size()]


def gather_shards[Result](results: Sequence[Result]) -> list[Result]:
    """Return the results of all items in their original order, given the `results` of this rank's shard."""
    shards = all_gather_objects(results)
    return [shards[index % len(shards)][index // len(shards)] for index in range(sum(map(len, shards)))]


def show_progress[Item](items: Iterable[Item], title: str, total: int | None = None) -> Iterable[Item]:
    """Iterate over `total` `items`. After a delay, the main process shows a progress bar named `title`."""
    return tqdm(items, title, total, unit="scan", leave=False, delay=2, disable=not is_main_process())


def barrier() -> None:
    if get_world_size() > 1:
        dist.barrier(_host_group)


def all_gather_objects[Item](value: Item) -> list[Item]:
    """Return the `value` of every rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value, _host_group)
    return values


def gather_objects[Item](value: Item) -> list[Item]:
    """Return the `value` of every rank on the main process, and an empty list on the others."""
    values = [value] * get_world_size() if is_main_process() else []
    if get_world_size() > 1:
        dist.gather_object(value, values or None, 0, _host_group)
    return values


def run_on_main_process[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap `function` so that only the main process runs it. The other ranks wait for its result."""

    @wraps(function)
    def run_and_broadcast(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        results: list[Any] = [function(*args, **kwargs) if is_main_process() else None]
        if get_world_size() > 1:
            dist.broadcast_object_list(results, 0, _host_group)
        return results[0]

    return run_and_broadcast


def all_reduce_max(*numbers: int) -> list[int]:
    """Return the element-wise maximum of `numbers` over the ranks. It is fast enough for every step."""
    values = torch.tensor(numbers, dtype=torch.int64)
    if get_world_size() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX, _host_group)
    return values.tolist()


def all_reduce_mean(values: Tensor) -> Tensor:
    """Return the mean of `values` over the ranks, with no gradient and no transfer to the host."""
    if get_world_size() == 1:
        return values.detach()
    total = values.detach().clone()
    dist.all_reduce(total)
    return total / get_world_size()


@contextmanager
def lock_output_directory(output_dir: Path | None, default_parent: Path) -> Iterator[OutputDirectory]:
    """Lock `output_dir`, or if it is None a new directory in `default_parent`, on behalf of all ranks."""
    path = output_dir or run_on_main_process(create_timestamped_directory)(default_parent)
    directory = OutputDirectory(path, writer=get_rank())
    with directory.lock() if is_main_process() else nullcontext():
        barrier()
        yield directory
