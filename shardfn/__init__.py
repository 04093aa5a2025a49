"""JAX-style functional sharding for PyTorch."""

from shardfn import checkpoint_policies, debug, random, tree
from shardfn._dtensor_core.host.caches import clear_caches
from shardfn._dtensor_core.layout.mesh import current_mesh as get_mesh
from shardfn._dtensor_core.lowering.traffic import Collective, count_collectives
from shardfn._dtensor_core.primitives.deferred_sums import no_sync
from shardfn._dtensor_core.runtime.ranks.agreement import check_ranks
from shardfn._dtensor_core.runtime.ranks.world import process_count, process_index
from shardfn.checkpoint import load, save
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
from shardfn.control import (
    associative_scan,
    cond,
    dynamic_index_in_dim,
    dynamic_slice,
    dynamic_slice_in_dim,
    dynamic_update_index_in_dim,
    dynamic_update_slice,
    dynamic_update_slice_in_dim,
    fori_loop,
    map,
    pure_callback,
    scan,
    switch,
    while_loop,
)
from shardfn.derivatives import (
    closure_convert,
    custom_gradient,
    custom_jvp,
    custom_root,
    custom_vjp,
    grad,
    linear_transpose,
    stop_gradient,
    value_and_grad,
)
from shardfn.dtensor import from_dtensor, to_dtensor
from shardfn.errors import ShardingError, ShardingWarning
from shardfn.experts import map_experts, ragged_all_to_all
from shardfn.extending import Rule, check_rule, register_rule
from shardfn.inspecting.checking import check
from shardfn.inspecting.display import visualize
from shardfn.inspecting.plan import Plan
from shardfn.inspecting.scopes import named_scope
from shardfn.inspecting.shapes import eval_shape
from shardfn.mesh import AbstractMesh, Hardware, Mesh, NamedSharding, make_mesh, set_mesh
from shardfn.mesh_search import search_meshes
from shardfn.nn.batches import shard_batches
from shardfn.nn.modules import match_specs, shard_module
from shardfn.nn.specs import default_specs
from shardfn.partition_spec import AUTO, P, PartitionSpec
from shardfn.patches.table import install
from shardfn.pickling import per_rank_pickles, restore_tensor
from shardfn.pipelining import pipeline, stage_boundary
from shardfn.remat import checkpoint_name, remat
from shardfn.shard import shard
from shardfn.shard_map import shard_map
from shardfn.tensor import ShardedTensor
from shardfn.with_sharding import (
    device_get,
    device_put,
    from_local,
    make_array_from_callback,
    reshard,
    typeof,
    with_sharding_constraint,
)

__all__ = [
    "AUTO",
    "AbstractMesh",
    "Collective",
    "Hardware",
    "Mesh",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "Plan",
    "Rule",
    "ShardedTensor",
    "ShardingError",
    "ShardingWarning",
    "all_gather",
    "all_to_all",
    "associative_scan",
    "axis_index",
    "axis_size",
    "check",
    "check_ranks",
    "check_rule",
    "checkpoint_name",
    "checkpoint_policies",
    "clear_caches",
    "closure_convert",
    "cond",
    "count_collectives",
    "custom_gradient",
    "custom_jvp",
    "custom_root",
    "custom_vjp",
    "debug",
    "default_specs",
    "device_get",
    "device_put",
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "eval_shape",
    "fori_loop",
    "from_dtensor",
    "from_local",
    "get_mesh",
    "grad",
    "linear_transpose",
    "load",
    "make_array_from_callback",
    "make_mesh",
    "map",
    "map_experts",
    "match_specs",
    "named_scope",
    "no_sync",
    "pcast",
    "per_rank_pickles",
    "pipeline",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "process_count",
    "process_index",
    "psum",
    "psum_scatter",
    "pure_callback",
    "pvary",
    "ragged_all_to_all",
    "random",
    "register_rule",
    "remat",
    "reshard",
    "restore_tensor",
    "save",
    "scan",
    "search_meshes",
    "set_mesh",
    "shard",
    "shard_batches",
    "shard_map",
    "shard_module",
    "stage_boundary",
    "stop_gradient",
    "switch",
    "to_dtensor",
    "tree",
    "typeof",
    "value_and_grad",
    "visualize",
    "while_loop",
    "with_sharding_constraint",
]


install()
