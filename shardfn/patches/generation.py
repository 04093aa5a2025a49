"""For plain prompts, `generate` picks its tokens from whole scores, by torch's own kernels and random stream.

Each token takes dozens of tiny ops, and sorts and draws that need the whole vocabulary. One gather is cheaper than
running those sharded, and the samples are then those of the model on one device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host.ambient import default_generators
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.tensor.eager.driver import as_first_rank_drew
from shardfn._dtensor_core.tensor.surroundings import is_staged
from shardfn.partition_spec import P

Method = Callable[..., Any]


@attrs.define
class _Generation:
    """One call of `generate`. It has a `mesh` once it has gathered scores."""

    until_the_end: contextlib.ExitStack
    mesh: Mesh | None = None


_running = PassLocal[_Generation | None]("generation", None)


@contextlib.contextmanager
def _first_ranks_stream(generator: torch.Generator, mesh: Mesh) -> Iterator[None]:
    """All ranks must pick the same tokens. One that was seeded apart gets its own stream back afterwards."""
    own = generator.get_state()
    shared = as_first_rank_drew(own, mesh).cpu()
    generator.set_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            generator.set_state(own)


def gathering_scores(process: Method) -> Method:
    """Split prompts keep their split, and ranks outside a mesh have no share in its random stream."""

    @functools.wraps(process)
    def wrapper(processors: Any, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Any:
        running = _running.get()
        mesh = placement.mesh_under(scores)
        if not running or not mesh or placement.mesh_under(input_ids) or mesh.has_outsiders or is_staged():
            return process(processors, input_ids, scores, **kwargs)
        if running.mesh is None and mesh.group is not None:
            for generator in default_generators(mesh.device_type):
                running.until_the_end.enter_context(_first_ranks_stream(generator, mesh))
        running.mesh = mesh
        processed = process(processors, input_ids, placement.gathered(scores), **kwargs)
        return placement.gathered(processed)  # a processor may run the model itself, as guidance does

    return wrapper


def with_whole_scores(generate: Method) -> Method:
    """The tokens come back on the model's mesh, wherever the prompts were."""

    @functools.wraps(generate)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack, _running.holding(running := _Generation(stack)):
            result = generate(*args, **kwargs)
        if running.mesh and isinstance(result, Tensor):
            return placement.moved(result, running.mesh, P())
        if running.mesh and hasattr(result, "sequences"):
            result.sequences = placement.moved(result.sequences, running.mesh, P())
        return result

    return wrapper
