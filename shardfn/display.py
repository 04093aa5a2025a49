"""Sharded tensors as text."""

import textwrap

from shardfn._dtensor_core import compat
from shardfn._dtensor_core.backends import backend_of
from shardfn._dtensor_core.cell import Sharded, current
from shardfn._dtensor_core.eager.value import Value, resharded
from shardfn._dtensor_core.layout import Layout
from shardfn.with_sharding import typeof


def describe(tensor: Sharded) -> str:
    """The `repr`. On ranks it never communicates, so one rank alone may print; it shows that rank's block."""
    with compat.plain_torch():
        value = current(tensor._cell)
        head = f"ShardedTensor({typeof(tensor)} on {value.mesh}"
        if not isinstance(value, Value) or not value.blocks:
            return f"{head}, {'donated' if isinstance(value, Value) else 'traced'})"
        mesh, varying, value = value.mesh, value.aval.varying, value.settled or value
        if mesh.own_point is None:
            value = resharded(value, Layout.whole(value.aval.shape, varying))
        if value.layout.partial:
            return f"{head}, a sum still pending: full_tensor() gives its value)"
        shown = []
        for point, block in zip(backend_of(mesh).points(value.layout.axes), value.blocks):
            place = ", ".join(f"{axis.name}={point[axis.position]}" for axis in value.layout.axes)
            shown.append(f"at {place}: {block}" if place else str(block))
        return head + ",\n" + textwrap.indent("\n".join(shown), "  ") + ")"
