"""What `jax.lax` has in place of Python's loops, branches and slices, so that a traced value may decide them."""

from shardfn.control.callbacks import pure_callback
from shardfn.control.loops import cond, fori_loop, scan, while_loop
from shardfn.control.maps import map, switch
from shardfn.control.parallel_scan import associative_scan
from shardfn.control.slices import (
    dynamic_index_in_dim,
    dynamic_slice,
    dynamic_slice_in_dim,
    dynamic_update_index_in_dim,
    dynamic_update_slice,
    dynamic_update_slice_in_dim,
)

__all__ = [
    "associative_scan",
    "cond",
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "fori_loop",
    "map",
    "pure_callback",
    "scan",
    "switch",
    "while_loop",
]
