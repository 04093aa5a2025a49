"""Filling a tree from an open checkpoint."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardfn import dtensor
from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.primitives.in_place import take_over
from shardfn._dtensor_core.tensor import boxes
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.tensor.eager.value import value_of
from shardfn._dtensor_core.tensor.names import identity, is_stateful, joined, one_level, stored_level, tied_names
from shardfn.checkpoint import adapters, conversions, optimizers
from shardfn.checkpoint.leaves import LONE, Leaves, dtensor_box, is_composite, root_name, weights_of
from shardfn.checkpoint.optimizers import SteppedWeight
from shardfn.checkpoint.outline import Container, Containers, as_described
from shardfn.checkpoint.source import Source, Stored, allowing
from shardfn.errors import ShardingError, suggest
from shardfn.nn import module_tensors
from shardfn.nn.wrappers import without_torch_wrappers
from shardfn.partition_spec import P
from shardfn.tensor import ShardedTensor


def _own_boxes(tensor: Tensor) -> list[boxes.Box]:
    if isinstance(tensor, Sharded):
        return boxes.boxes_of(value_of(tensor))
    return [dtensor_box(tensor) if dtensor.is_dtensor(tensor) else boxes.Box.whole(tensor)]


def _uninitialised(like: Tensor) -> Tensor:
    if isinstance(like, Sharded):
        return boxes.uninitialised(value_of(like))
    return torch.empty_like(like, device="cpu" if like.is_meta else like.device)


def _same_here(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one layout have the same values in this process."""
    pairs = ((a.data, b.data) for a, b in zip(_own_boxes(first), _own_boxes(second)))
    return all(torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def _shaped_like(value: Any, like: Any) -> Any:
    """A value that was stored as one, with the shardings of `like` and with the classes that JSON loses."""
    if isinstance(value, Tensor):
        fits = isinstance(like, Tensor) and like.shape == value.shape
        return module_tensors.placed_like(value, like) if fits else value
    if type(like) is tuple and type(value) is list:
        return (*map(_shaped_like, value, like), *value[len(like) :])
    stored, wanted = trees.stored_branch(value), trees.stored_branch(like)
    if stored is None or wanted is None:
        return value
    likes = dict(zip(wanted.keys, wanted.children))
    items = {key: _shaped_like(item, likes.get(key)) for key, item in zip(stored.keys, stored.children)}
    if trees.is_record(like) and type(value) is dict and items.keys() == likes.keys():
        return wanted.rebuild([items[key] for key in likes])
    return stored.rebuild(list(items.values()))


def _pattern(stored: Stored, hint: Any) -> Tensor:
    """A tensor of the stored shape and dtype, which is placed as nearly like `hint` as they allow."""
    blank = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    if not isinstance(hint, Tensor) or is_composite(hint):
        return blank
    if hint.shape == stored.shape:
        if hint.dtype == stored.dtype:
            return hint
        blank = torch.empty_like(hint, dtype=stored.dtype)
    elif isinstance(hint, ShardedTensor):
        blank = placement.moved(blank, hint.mesh, P(*hint.spec) if hint.ndim == blank.ndim else P())
    else:
        blank = torch.empty_like(blank, device=hint.device)
    is_trained = hint.requires_grad and (blank.is_floating_point() or blank.is_complex())
    return nn.Parameter(blank, is_trained) if isinstance(hint, nn.Parameter) else blank.requires_grad_(is_trained)


def _computed(module: nn.Module, name: str, like: Tensor) -> Tensor:
    if (value := conversions.computed(module, name)) is None:
        raise ShardingError(
            f"the module's {name} is a meta tensor that state_dict() leaves out, so no checkpoint has its values. "
            "Build the submodule that owns it outside torch.device('meta')."
        )
    return module_tensors.placed_like(value, like)


def _overwrite(weight: Tensor, values: Tensor) -> None:
    if isinstance(weight, nn.Parameter) and weight.is_meta:
        take_over(weight, values)
    else:
        weight.copy_(values)


class Restoration:
    """`read` builds the new tree and changes nothing. The modules and optimisers in it change when `updates` run."""

    def __init__(self, source: Source, leaves: Leaves) -> None:
        self.source = source
        self.updates: list[Callable[[], Any]] = []
        self._names = dict.fromkeys([*source.tensors, *source.values])
        self._by_bare_name = {without_torch_wrappers(name): name for name in self._names}
        self._containers = Containers(source.outline, source.paths, list(self._names))
        self._leaves = leaves
        self._tied = tied_names(leaves.by_name.items())
        self._stepped = {id(weight) for optimizer in leaves.optimizers.values() for weight in weights_of(optimizer)}
        self._loaded: dict[Hashable, Tensor] = {}
        self._assigned: dict[Hashable, tuple[str, Tensor]] = {}
        """For each tensor of a module, the first of its names, and the values that it is to get."""
        self._stateful_names: list[str] = []
        self._found: set[str] = set()

    def _spelling(self, name: str) -> str | None:
        """A name may be stored with other wrappers in it, and a tied weight once, under any of its names."""
        candidates = (name, self.source.aliases.get(name, name), *self._tied.get(name, ()))
        spellings = (*candidates, *(self._by_bare_name.get(without_torch_wrappers(known)) for known in candidates))
        return next((known for known in spellings if known in self._names), None)

    def _find(self, name: str, is_tensor: bool) -> str:
        if (found := self._spelling(name)) is None:
            raise ShardingError(
                f"it has no {name!r}.{suggest(name, self._names)} It holds {len(self._names)} entries, such as "
                f"{list(self._names)[:3]}. {self.source.advice}"
            )
        if (found in self.source.tensors) != is_tensor:
            raise ShardingError(f"{name!r} is a tensor in `like` or in the checkpoint, but not in both.")
        self._found.add(found)
        return found

    def _beneath(self, name: str) -> list[str]:
        return [entry.removeprefix(f"{name}.") for entry in self._names if entry.startswith(f"{name}.")]

    def left_over(self) -> list[str]:
        """The entries that were saved as part of a module or another stateful object, which it has no place for."""
        prefixes = tuple("" if self.source.is_one_model else joined(name, "") for name in self._stateful_names)
        tensors = self.source.tensors
        used = {id(tensors[name]) for name in self._found if name in tensors}  # one may have several names
        unread = (name for name in self._names if name.startswith(prefixes) and name not in self._found)
        if self.source.is_one_model:
            return [name for name in unread if name in tensors and id(tensors[name]) not in used]
        return [name for name in unread if id(tensors.get(name)) not in used]

    def _tensor(self, name: str, like: Tensor) -> Tensor:
        found = self._find(name, is_tensor=True)
        stored = self.source.tensors[found]
        if stored.shape != like.shape:
            raise ShardingError(f"{name!r} was saved with shape {stored.shape}, but `like` has {tuple(like.shape)}.")
        if not torch.can_cast(stored.dtype, like.dtype):
            raise ShardingError(f"{name!r} was saved as {stored.dtype}, whose values `like`'s {like.dtype} can't hold.")
        if (key := (id(stored), identity(like))) in self._loaded:
            return self._loaded[key]
        stored.fill(_own_boxes(new := _uninitialised(like)))
        if isinstance(like, nn.Parameter):
            new = nn.Parameter(new, False)
        self._loaded[key] = new
        return new.requires_grad_(like.requires_grad)

    def _check_tie(self, name: str, like: Tensor, new: Tensor) -> None:
        first_name, first = self._assigned.setdefault(identity(like), (name, new))
        if first is not new and not is_composite(new) and not _same_here(first, new):
            raise ShardingError(
                f"{first_name!r} and {name!r} are one tied weight in `like`, but were saved with different values. "
                "Untie them, as with tie_word_embeddings=False."
            )

    def _stored_keys(self, name: str, module: nn.Module, keys: list[str]) -> dict[str, str | None]:
        """Where beneath `name` the checkpoint has each entry of a module. It need not have all of a `peft` model."""
        if not adapters.has_adapters(module) or all(self._spelling(joined(name, key)) for key in keys):
            return {key: key for key in keys}
        ties = tied_names((without_torch_wrappers(key), item) for key, item in module.state_dict().items())
        found = adapters.stored_names(
            module, lambda key: self._spelling(joined(name, key)) is not None, name in self.source.adapters
        )

        def of_any_name(key: str) -> str | None:
            stored = (tie for tie in map(found.get, (key, *ties[key])) if tie and self._spelling(joined(name, tie)))
            return next(stored, found[key])

        return {key: of_any_name(without_torch_wrappers(key)) for key in keys}

    def _module(self, name: str, module: nn.Module) -> None:
        state = module.state_dict()
        stored_keys = self._stored_keys(name, module, list(state))
        for key, stored_key in stored_keys.items():
            if stored_key is not None:
                read = self.read if isinstance(state[key], Tensor) else self._as_saved
                state[key] = read(joined(name, stored_key), state[key])
        keys = {without_torch_wrappers(key): key for key in state}  # a wrapper may take its name out of these
        for_meta, starters = {}, []
        for own_name, tensor in module_tensors.named_tensors(module):
            if not (key := keys.get(without_torch_wrappers(own_name), "")):
                if tensor.is_meta:
                    for_meta[own_name] = _computed(module, own_name, tensor)
            elif stored_keys[key] is not None:
                self._check_tie(joined(name, key), tensor, state[key])
                for_meta[own_name] = state[key]
            elif name in self.source.adapters and not tensor.is_meta:
                continue  # the base weights stay, and so does what other adapters have derived from them
            elif start := adapters.starter(module, own_name, tensor):
                for_meta[own_name] = state[key] = _uninitialised(tensor).zero_()
                starters.append(start)
        self._stateful_names.append(name)
        # Before its optimiser, which puts its state where the weights are.
        self.updates[:0] = [functools.partial(module_tensors.materialise, module, state, for_meta), *starters]

    def _as_saved(self, name: str, hint: Any = None, each_hint: Callable[[str], Any] | None = None) -> Any:
        """An entry with the structure, shapes and dtypes that were saved. `hint` gives shardings and classes.

        `each_hint` does so instead for each tensor beneath it, by its name.
        """
        if is_stateful(hint) or id(hint) in self._stepped:
            return self.read(name, hint)
        found = self._spelling(name) or name
        if found in self.source.tensors:
            return self._tensor(name, _pattern(self.source.tensors[found], each_hint(found) if each_hint else hint))
        if found in self.source.values:
            return self._value(name, hint)
        container = self._containers.recorded(name, hint) or self._containers.inferred(name, hint)
        return self._filled(container, hint, each_hint) if container else self._read_like(name, hint)

    def _filled(self, container: Container, hint: Any, each_hint: Callable[[str], Any] | None = None) -> Any:
        hints = dict(zip(level.keys, level.children)) if (level := one_level(hint)) else {}
        children = [self._as_saved(joined(container.name, key), hints.get(key), each_hint) for key in container.keys]
        return container.holding(children, hint)

    def _object(self, name: str, thing: Any) -> None:
        """It gets the state that was saved, however long. One of another class must find all its own keys there."""
        like = thing.state_dict()
        if self._containers.facts(name).get("class", type(thing).__name__) == type(thing).__name__:
            state = self._as_saved(name, like)
        else:
            container = self._containers.inferred(name, like)
            state = self._filled(container, like) if container else self._read_like(name, like)
        self._expect_all_read(name)
        self.updates.append(functools.partial(thing.load_state_dict, state))

    def _expect_all_read(self, name: str) -> None:
        """With an outline, all of this rank's entries have been read, and any others are other ranks'."""
        if not self._containers.facts(name):
            self._stateful_names.append(name)

    def _own_weights(self, optimizer: Any, groups: list[dict[str, Any]]) -> list[SteppedWeight]:
        in_tree, in_modules = self._leaves.parameter_names(), defaultdict(list)
        for module in self._leaves.modules.values():
            for name, weight in module.named_parameters(remove_duplicate=False):
                in_modules[id(weight)].append(name)
        return [
            entry._replace(
                shape=tuple(weight.shape),
                in_tree=in_tree.get(id(weight), ()),
                in_model=[*entry.in_model, *in_modules[id(weight)]],
            )
            for entry, weight in zip(optimizers.saved_weights(groups, None), weights_of(optimizer))
        ]

    def _saved_groups(self, name: str, groups: list[dict[str, Any]], own: list[SteppedWeight]) -> list[dict[str, Any]]:
        """DCP's flattened state dict has no groups, but the settings of each parameter under its name."""
        if count := len(self._containers.keys(name)):
            if count != len(groups):
                raise ShardingError(f"{name!r} was saved with {count} groups, and has {len(groups)} now.")
            return [self._settings(joined(name, at), group) for at, group in enumerate(groups)]
        stored = {without_torch_wrappers(key): key for key in (e.rpartition(".")[0] for e in self._beneath(name))}
        saved: list[dict[str, Any]] = [{"params": []} for _ in groups]
        for entry in own:
            key = next(filter(None, (stored.get(without_torch_wrappers(label)) for label in entry.in_model)), None)
            if key is None:
                raise ShardingError(f"it has no {name!r} for {entry}. {self.source.advice}")
            saved[entry.group] |= self._settings(joined(name, key), groups[entry.group])
            saved[entry.group]["params"].append(key)
        return saved

    def _keys(self, name: str) -> list[Any]:
        return self._containers.keys(name) or [key for key in self._beneath(name) if "." not in key]

    def _settings(self, name: str, hints: dict[str, Any]) -> dict[str, Any]:
        return {key: self._as_saved(joined(name, key), hints.get(key)) for key in self._keys(name)}

    def _state_of(self, name: str, optimizer: Any, weight: Tensor, old: SteppedWeight, new: SteppedWeight) -> Any:
        """What has the weight's shape is placed like it."""
        prefix = joined(name, f"state.{old.key}")

        def hint(entry: str) -> Tensor | None:
            shape = self.source.tensors[entry].shape
            if shape and shape != new.shape and optimizers.is_elementwise(optimizer):
                raise optimizers.misfit(name or "the optimiser", old, shape, new)
            return weight.detach() if shape == new.shape and entry != f"{prefix}.step" else None

        if self._containers.keys(prefix) or prefix in self._names:
            return self._as_saved(prefix, each_hint=hint)
        keys = self._keys(prefix) if isinstance(old.key, str) else ()
        return {key: self._as_saved(joined(prefix, key), each_hint=hint) for key in keys}

    def _optimizer(self, name: str, optimizer: Any) -> None:
        """A new optimiser has no state to be `like`, so the checkpoint says what there is, and the parameters how."""
        like = optimizer.state_dict()
        own, weights = self._own_weights(optimizer, like["param_groups"]), weights_of(optimizer)
        groups = self._saved_groups(joined(name, "param_groups"), like["param_groups"], own)
        saved = optimizers.saved_weights(groups, self._containers.facts(name).get("parameters"))
        state = {}
        for old, at in zip(saved, optimizers.matched(name or "the optimiser", saved, own)):
            found = self._state_of(name, optimizer, weights[at], old, own[at])
            if not isinstance(found, dict) or found:
                state[own[at].key] = found
        of_parameters = {str(entry.key) for entry in saved}
        for key in self._containers.keys(joined(name, "state")):
            if str(key) not in of_parameters:
                state[key] = self._as_saved(joined(name, f"state.{key}"), like["state"].get(key))
        for group, settings in zip(like["param_groups"], groups):
            group |= {key: item for key, item in settings.items() if key not in ("params", "param_names")}
        for key in self._containers.keys(name):
            if str(key).partition(".")[0] not in ("state", "param_groups"):
                like[key] = self._as_saved(joined(name, key), like.get(key))
        self._expect_all_read(name)
        self.updates.append(functools.partial(optimizer.load_state_dict, like | {"state": state}))

    def _value(self, name: str, like: Any) -> Any:
        """The classes of the records in `like` are the user's own, and so are trusted."""
        found = self._find(name, is_tensor=False)
        with allowing(type(node) for node in trees.inner_nodes(like, trees.stored_branch) if trees.is_record(node)):
            return _shaped_like(as_described(self.source.values[found](), self._containers.facts(found)), like)

    def read_root(self, like: Any) -> Any:
        """Where `like` has `None`s, only the checkpoint tells whether the tree was stored as one value or by parts."""
        is_lone = list(self._names) == [LONE] and not self._containers.facts("")
        if like is None:
            return self.read(LONE if is_lone else "", like)
        if not is_stateful(like) and one_level(like) and not isinstance(like, Mapping):
            return self.read(LONE if is_lone and LONE in self.source.values else "", like)
        return self.read(root_name(like), like)

    def read(self, name: str, like: Any) -> Any:
        if name in self._leaves.optimizers:
            self._optimizer(name, like)
        elif isinstance(like, nn.Module):
            self._module(name, like)
        elif is_stateful(like):
            self._object(name, like)
        elif like is None:
            return self._as_saved(name)
        elif id(like) in self._stepped:  # a new tensor would leave the optimiser stepping the old one
            self.updates.insert(0, functools.partial(_overwrite, like, self._read_like(name, like)))
        else:
            return self._read_like(name, like)
        return like

    def _read_like(self, name: str, like: Any) -> Any:
        """An entry with the structure, shapes and dtypes of `like`."""
        if is_composite(like) and self._spelling(name) in self.source.values:
            value = self._value(name, None)
            if getattr(value, "shape", None) != like.shape:
                raise ShardingError(f"{name!r} was not saved as a tensor of `like`'s shape, {tuple(like.shape)}.")
            return value.to(like.device) if not like.is_meta else value
        if isinstance(like, Tensor):
            return self._tensor(name, like)
        # A sequence without tensors is stored as one value, but its `None`s may stand for tensors.
        is_split = trees.is_record(like) or (isinstance(like, Sequence) and bool(self._containers.keys(name)))
        level = one_level(like) if is_split else stored_level(like)
        if level is None or name in self.source.values:
            return self._value(name, like)
        if not level.children and (unread := self._beneath(name)):
            raise ShardingError(
                f"{name!r} is empty in `like`, so {len(unread)} saved entries, such as {unread[0]!r}, would be lost. "
                "For the state of a new optimiser, put the optimiser itself in `like`, and not its state_dict()."
            )
        return level.rebuild([self.read(joined(name, key), child) for key, child in zip(level.keys, level.children)])
