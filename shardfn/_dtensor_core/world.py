"""The processes behind a mesh: joining them, and picking this one's device."""

import datetime
import importlib
import os

import torch
import torch.distributed as dist

from shardfn.errors import ShardingError, suggest

_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def on_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def process_index() -> int:
    """This process's rank: 0 in one process."""
    return dist.get_rank() if on_ranks() else int(os.environ["RANK"]) if _launched() else 0


def process_count() -> int:
    """The number of ranks: 1 in one process."""
    return dist.get_world_size() if on_ranks() else int(os.environ["WORLD_SIZE"]) if _launched() else 1


def expects_ranks() -> bool:
    return on_ranks() or _launched()


def usable_device_type(device_type: str | None) -> str:
    """`device_type` once it is known to work here; by default the machine's accelerator, else the CPU."""
    if device_type is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator and accelerator.type in _BACKENDS else "cpu"
    if not isinstance(device_type, str) or device_type not in _BACKENDS:
        raise ShardingError(
            f"device_type {device_type!r} is not one of {list(_BACKENDS)}.{suggest(device_type, _BACKENDS)}"
        )
    if device_type == "npu" and not hasattr(torch, "npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, RuntimeError, OSError) as error:
            raise ShardingError(
                f"device_type 'npu' needs torch_npu and the Ascend toolkit ({error}). "
                "Install CANN, source its set_env.sh, and install shardfn with its `npu` extra."
            ) from error
    if device_type != "cpu" and not torch.get_device_module(device_type).is_available():
        raise ShardingError(
            f"device_type {device_type!r}: torch {torch.__version__} finds no such device. "
            f"Install a {device_type.upper()} build of torch and the driver, or pass device_type='cpu'."
        )
    return device_type


def local_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def join(device_type: str, timeout: float | None) -> "dist.ProcessGroup | None":
    """The group of all ranks, started here under a launcher; `None` in one process."""
    if _launched() and device_type != "cpu" and "LOCAL_RANK" in os.environ:
        torch.get_device_module(device_type).set_device(int(os.environ["LOCAL_RANK"]))
    if _launched() and not on_ranks():
        # Ranks may start far apart, so a short timeout for collectives must not bound the rendezvous.
        dist.init_process_group(_BACKENDS[device_type], timeout=datetime.timedelta(seconds=max(timeout or 0, 600)))
    return dist.group.WORLD if on_ranks() else None
