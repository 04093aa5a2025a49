"""Unless its prompts are split, `generate` picks tokens from whole logits, by torch's own kernels and random stream.

Each token takes dozens of tiny ops, and sorts and draws that need the whole vocabulary. One gather is cheaper than
running those sharded, and the samples are then those of the model on one device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardfn._dtensor_core.host.ambient import default_generators
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.tensor.eager.driver import as_first_rank_drew, is_split
from shardfn._dtensor_core.tensor.surroundings import is_staged
from shardfn.partition_spec import P

Method = Callable[..., Any]

_is_generating = PassLocal("generating", False)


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


@torch.compiler.disable
def _gather_logits(model: nn.Module, args: Any, output: Any) -> None:
    """A forward hook. Other threads may be using the model for something else."""
    if _is_generating.get() and not is_staged() and isinstance(logits := getattr(output, "logits", None), Tensor):
        output.logits = placement.gathered(logits)


@contextlib.contextmanager
def _with_plain_logits(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for generator in () if mesh.group is None else default_generators(mesh.device_type):
            stack.enter_context(_first_ranks_stream(generator, mesh))
        stack.enter_context(model.register_forward_hook(_gather_logits))
        stack.enter_context(_is_generating.holding(True))
        yield


def _is_prompt(argument: Any) -> bool:
    """Whether it holds tokens, or something for each token, as a mask does."""
    return isinstance(argument, Tensor) and not argument.is_floating_point()


def _plain(argument: Any) -> Any:
    return placement.gathered(argument) if _is_prompt(argument) else argument


def picking_from_whole_logits(generate: Method) -> Method:
    """The tokens come back on the model's mesh, but for an assistant's, which the outer call goes on with.

    Ranks outside a mesh have no share in its random stream, so on such a mesh all stays sharded.
    """

    @functools.wraps(generate)
    def wrapper(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        mesh = next(filter(None, map(placement.mesh_under, model.parameters())), None)
        prompts = filter(_is_prompt, (*args, *kwargs.values()))
        if mesh is None or mesh.has_outsiders or is_staged() or any(map(is_split, prompts)):
            return generate(model, *args, **kwargs)
        with _with_plain_logits(model, mesh):
            result = generate(model, *map(_plain, args), **{name: _plain(item) for name, item in kwargs.items()})
        if _is_generating.get():
            return result
        if hasattr(result, "sequences"):
            result.sequences = placement.moved(result.sequences, mesh, P())
        return placement.moved(result, mesh, P()) if isinstance(result, Tensor) else result

    return wrapper
