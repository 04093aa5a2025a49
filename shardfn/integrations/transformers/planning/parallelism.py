"""The ways to lay a training job out on its devices."""

import math
import warnings
from collections.abc import Iterator
from functools import cached_property

import attrs
import torch

from shardfn._dtensor_core.layout.hardware import Hardware
from shardfn.errors import ShardingWarning
from shardfn.integrations.transformers.planning.model import Model
from shardfn.mesh import AbstractMesh
from shardfn.mesh_search import divisors, shapes_of
from shardfn.nn.specs import default_specs

LEAST_TOKENS = 512
"""Of one sequence on one device. Attention has no ring below twice that."""

_MOST_AXES = 3  # within a stage: with more, one plan takes minutes


@attrs.frozen(slots=False)
class Job:
    """A model, a cluster, and the size of one step."""

    model: Model
    devices: int
    hardware_name: str
    batch: int
    tokens: int
    dtype: torch.dtype = torch.float32
    """Of the weights, their gradients and the optimiser's state."""

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware.preset(self.hardware_name)

    @property
    def autocasts(self) -> bool:
        """With float32 weights, matmuls run in bfloat16 wherever that is the faster."""
        is_faster = self.hardware.flop_rate(torch.bfloat16) > self.hardware.float32_flops
        return self.dtype == torch.float32 and is_faster

    @property
    def matmul_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.autocasts else self.dtype


@attrs.frozen
class Parallelism:
    """The sizes of a mesh's axes, from the outermost in, and the microbatches."""

    pp: int = 1
    """Stages of a pipeline."""
    replica: int = 1
    """Splits the batch and no weight, as in HSDP."""
    data: int = 1
    """Splits the batch and every weight, as in FSDP."""
    ep: int = 1
    """As `data`, but experts stay where they are, and tokens travel to them."""
    cp: int = 1
    """Splits each sequence, and every weight."""
    tp: int = 1
    """Splits each layer's work, as in Megatron."""
    microbatches: int = 1

    @property
    def shape(self) -> dict[str, int]:
        """The axes that have several devices. A stage needs at least one axis besides the pipeline's."""
        sizes = {name: size for name, size in attrs.asdict(self).items() if name != "microbatches" and size > 1}
        return sizes if set(sizes) - {"pp"} else sizes | {"data": 1}

    def axes(self, *names: str) -> tuple[str, ...]:
        """Those of these that the mesh has."""
        return tuple(name for name in names if name in self.shape)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        return self.axes("replica", "data", "ep")

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        """The arguments of `default_specs`."""
        roles = {"fsdp": self.axes("data", "ep", "cp"), "tp": self.axes("tp"), "ep": self.axes("ep")}
        return {role: axes for role, axes in roles.items() if axes}

    @property
    def shards(self) -> int:
        """Over how many devices one copy of the weights is spread."""
        return self.pp * self.data * self.ep * self.cp * self.tp

    def rows(self, batch: int) -> int:
        """The sequences that the busiest device has a part in."""
        return math.ceil(batch / (self.replica * self.data * self.ep))

    def mesh(self, hardware: Hardware) -> AbstractMesh:
        return AbstractMesh(tuple(self.shape.values()), tuple(self.shape), hardware=hardware)

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.shape.items())


def expert_weights(model: Model) -> list[str]:
    """The names of the weights that stack experts."""
    has_stacks = any(weight.ndim == 3 for weight in model.whole.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShardingWarning)  # that there are none is an answer here
        return list(default_specs(model.whole, ep="ep")) if has_stacks else []


def _microbatch_counts(rows: int) -> list[int]:
    return sorted({*divisors(rows), *(2**power for power in range(rows.bit_length()))})


def candidates(job: Job, experts: int) -> Iterator[Parallelism]:
    """Every device has at least one row, one layer, one head and `LEAST_TOKENS`, and as many experts as the others.

    Tensor parallelism stays within a node. HSDP splits the weights over one node.
    """
    node, heads = job.hardware.devices_per_node or job.devices, getattr(job.model.text, "num_attention_heads", 1)
    for rest, pp, cp, tp in shapes_of(job.devices, 4):
        splits_well = heads % tp == 0 and tp <= node and (cp == 1 or job.tokens // cp >= LEAST_TOKENS)
        if not splits_well or rest > job.batch or pp > job.model.layers:
            continue
        for ep in divisors(math.gcd(rest, experts or 1)):
            in_a_node = math.gcd(rest // ep, max(node // (ep * cp * tp), 1))
            for data in dict.fromkeys((rest // ep, in_a_node)):
                mesh = Parallelism(pp, rest // ep // data, data, ep, cp, tp)
                if len(mesh.shape) - (pp > 1) > _MOST_AXES:
                    continue
                counts = _microbatch_counts(mesh.rows(job.batch))
                yield from (attrs.evolve(mesh, microbatches=count) for count in counts if pp == 1 or count > 1)
