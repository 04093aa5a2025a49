"""Replacing a module's tensors, so that ties, shardings and the parameters that optimisers hold all survive."""

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardfn._dtensor_core.host import module_hooks
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.primitives.in_place import take_over
from shardfn._dtensor_core.runtime.ranks import provenance
from shardfn._dtensor_core.tensor import rank_checks
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.tensor.names import tied_names
from shardfn._dtensor_core.tensor.surroundings import is_staged
from shardfn.partition_spec import P
from shardfn.tensor import ShardedTensor


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, then buffers, under every name that they have."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def distinct_tensors(module: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Each parameter and buffer once, with all its names."""
    groups: dict[int, tuple[list[str], Tensor]] = {}
    for name, tensor in named_tensors(module):
        groups.setdefault(id(tensor), ([], tensor))[0].append(name)
    return list(groups.values())


def has_own_ops(tensor: Tensor) -> bool:
    """Whether it is of a subclass that decides what ops on it mean, as quantised weights do."""
    if isinstance(tensor, Sharded):
        return False
    own_classes = [kind for kind in type(tensor).__mro__ if kind not in nn.Parameter.__mro__]
    return any(name in vars(kind) for kind in own_classes for name in ("__torch_dispatch__", "__torch_function__"))


def placed_like(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with the sharding of `like`, if that has one."""
    if not isinstance(like, ShardedTensor):
        return tensor
    return placement.moved(tensor.detach(), like.mesh, P(*like.spec))


def _bind(module: nn.Module, names: Sequence[str], tensor: Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, tensor)


def replace(module: nn.Module, names: Sequence[str], old: Tensor, new: Tensor) -> Tensor:
    """Put `new` in the place of a module's tensor. A parameter stays the same object, for optimisers that hold it."""
    if isinstance(old, nn.Parameter):
        take_over(old, new)
        new = old
    _bind(module, names, new)
    return new


def _load_and_tie(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`load_state_dict(assign=True)` gives each name of a tied weight a parameter of its own. This ties them again."""
    tied = [names for names, _ in distinct_tensors(module) if len(names) > 1]
    result = type(module).load_state_dict(module, *args, **kwargs)
    tensors = dict(named_tensors(module))
    for names in tied:
        _bind(module, names, min((tensors[name] for name in names), key=lambda tensor: tensor.is_meta))
    _guard_ties(module)
    return result


def _guard_ties(module: nn.Module) -> None:
    """Wrap the module's `load_state_dict` while it has tied meta weights."""
    if any(len(names) > 1 and tensor.is_meta for names, tensor in distinct_tensors(module)):
        vars(module).setdefault("load_state_dict", functools.partial(_load_and_tie, module))
    elif getattr(vars(module).get("load_state_dict"), "func", None) is _load_and_tie:
        del vars(module)["load_state_dict"]


def _place_assigned(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    """Before `load_state_dict(assign=True)`: a plain value takes the sharding of the tensor that it replaces.

    Pickled modules name this function.
    """
    if not metadata.get("assign_to_params_buffers"):
        return
    placings = []
    for name, tensor in named_tensors(module):
        given: Any = state.get(prefix + name)
        is_plain = isinstance(given, Tensor) and not isinstance(given, Sharded)
        if is_plain and isinstance(tensor, ShardedTensor) and given.shape == tensor.shape:
            placings.append((prefix + name, given, tensor.mesh, P(*tensor.spec)))
    state.update(placed("load_state_dict", placings))


def placed(what: str, placings: Sequence[tuple[str, Tensor, Mesh, P]]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor under its spec, one at a time. Two that share their memory go on sharing it."""
    checksums = rank_checks.check_placing(what, placings)
    aliases = tied_names(placing[:2] for placing in placings)
    moved: dict[str, Tensor] = {}
    for name, tensor, mesh, spec in placings:
        first = aliases[name][0]
        if first not in moved:
            with provenance.known(checksums.get(name)):
                moved[first] = placement.moved(tensor.detach(), mesh, spec)
        yield name, moved[first].detach()


def materialise(module: nn.Module, state: Mapping[str, Any], for_meta: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, also for a module with meta tensors, whose parameters stay the objects that they are.

    `for_meta` has the values of those, by the names that `named_tensors` gives them.
    """
    for names, tensor in distinct_tensors(module):
        if tensor.is_meta:
            replace(module, names, tensor, for_meta[names[0]])
    _guard_ties(module)
    module.load_state_dict(state)


def restore_shardings(module: nn.Module, shardings: Mapping[str, NamedSharding]) -> None:
    """Give the named tensors these shardings, where they have lost them."""
    lost = [
        (names, tensor, shardings[names[0]])
        for names, tensor in distinct_tensors(module)
        if names[0] in shardings and getattr(tensor, "sharding", None) != shardings[names[0]]
    ]
    placings = [(names[0], tensor, sharding.mesh, sharding.spec) for names, tensor, sharding in lost]
    for (names, tensor, _), (_, moved) in zip(lost, placed("resizing", placings)):
        replace(module, names, tensor, moved)
    guard_loads(module)


def guard_loads(module: nn.Module) -> None:
    """Make `load_state_dict` keep shardings and ties."""
    for part in module.modules():
        if not module_hooks.runs_before_load(part, _place_assigned):
            part.register_load_state_dict_pre_hook(_place_assigned)
    _guard_ties(module)


def place_optimizer_state(optimizer: Optimizer) -> None:
    """Before a step: state that was made before sharding, or loaded plain, takes the sharding of its parameter."""
    if torch.compiler.is_compiling() or is_staged():
        return
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, ShardedTensor) or not parameter.ndim:
            continue
        for key, item in state.items():
            is_astray = item.mesh != parameter.mesh if isinstance(item, ShardedTensor) else type(item) is Tensor
            if is_astray and item.shape == parameter.shape and item.layout == torch.strided:
                state[key] = placed_like(item, parameter)
            elif is_astray and isinstance(item, ShardedTensor) and item.ndim:  # such as Adafactor's factors
                keeps_split = set(item.spec.axis_names) <= set(parameter.mesh.shape)
                state[key] = placement.moved(item.detach(), parameter.mesh, P(*item.spec) if keeps_split else P())


_inspected: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
"""For each optimiser, the number of parameters that had state when it was last looked at."""


def report_whole_state(optimizer: Optimizer, *_: Any) -> None:
    """After a step: state whose class defines its own ops, as quantised moments do, can't be split like its weight."""
    if torch.compiler.is_compiling() or _inspected.get(optimizer) == len(optimizer.state):
        return
    _inspected[optimizer] = len(optimizer.state)
    whole = [
        type(item).__name__
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, ShardedTensor) and parameter.spec.axis_names
        for item in state.values()
        if isinstance(item, Tensor) and has_own_ops(item) and item.numel() >= parameter.numel()
    ]
    if whole:
        warn(
            f"{type(optimizer).__name__} keeps {len(whole)} tensors of its state whole on every device, and gathers "
            f"the gradients to update them: their class, {whole[0]}, defines its own ops. An optimiser with ordinary "
            "tensors, such as torch.optim.AdamW, splits its state like the weights and sends nothing."
        )


_place_assigned.__module__ = "shardfn.module_tensors"  # the name under which pickles hold it
