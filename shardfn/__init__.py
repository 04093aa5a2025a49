"""JAX-style functional sharding for PyTorch."""

from shardfn._dtensor_core.traffic import Collective, count_collectives
from shardfn._dtensor_core.world import process_count, process_index
from shardfn.collectives import (
    all_gather,
    all_to_all,
    axis_index,
    axis_size,
    pcast,
    pmax,
    pmean,
    pmin,
    ppermute,
    psum,
    psum_scatter,
    pvary,
)
from shardfn.errors import ShardingError, ShardingWarning
from shardfn.mesh import Mesh, NamedSharding, make_mesh, set_mesh
from shardfn.partition_spec import AUTO, P, PartitionSpec
from shardfn.plan import Plan
from shardfn.remat import remat
from shardfn.shard import shard
from shardfn.shard_map import shard_map
from shardfn.tensor import ShardedTensor
from shardfn.with_sharding import device_get, device_put, from_local, reshard, typeof, with_sharding_constraint

__all__ = [
    "AUTO",
    "Collective",
    "Mesh",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "Plan",
    "ShardedTensor",
    "ShardingError",
    "ShardingWarning",
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "count_collectives",
    "device_get",
    "device_put",
    "from_local",
    "make_mesh",
    "pcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "process_count",
    "process_index",
    "psum",
    "psum_scatter",
    "pvary",
    "remat",
    "reshard",
    "set_mesh",
    "shard",
    "shard_map",
    "typeof",
    "with_sharding_constraint",
]
