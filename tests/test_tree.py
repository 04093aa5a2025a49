"""Paths, folds and static fields of trees."""

import collections
import dataclasses

import pytest
import torch
from harness import assert_same, randn

import shardfn as sf
from shardfn import P, tree

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class State:
    x: torch.Tensor
    powers: list = tree.static(default_factory=lambda: [2])  # noqa: RUF009


def test_paths_name_keys_positions_and_fields():
    nested = {"b": [Pair(1, None), State(2)], "a": collections.OrderedDict(z=3)}
    found = [(tree.keystr(path), leaf) for path, leaf in tree.leaves_with_path(nested)]
    assert found == [("['a']['z']", 3), ("['b'][0].first", 1), ("['b'][1].x", 2)]
    assert tree.leaves(tree.map_with_path(lambda path, x, y: tree.keystr(path), nested, nested)) == [*dict(found)]
    ((path, _),), _ = tree.flatten_with_path({"b": [State(2)]})
    assert (path[0].key, path[1].idx, path[2].name) == ("b", 0, "x")


def test_reduce_and_all_go_through_the_leaves():
    assert tree.reduce(lambda a, b: 10 * a + b, {"b": [1, 2], "a": 3}) == 312
    assert tree.reduce(lambda a, b: [a, b], [1], None) == [None, 1]
    assert (tree.all([1, {"a": True}]), tree.all([1, [0]])) == (True, False)
    with pytest.raises(sf.ShardingError, match="initializer"):
        tree.reduce(max, [])


def test_shard_follows_a_static_field_as_it_changes(mesh):
    def step(_, state):
        return State(state.x ** state.powers[0], state.powers)

    run, state = sf.shard(lambda s: sf.fori_loop(0, 1, step, s), in_specs=P("x"), fullgraph=True), State(randn(4))
    first = run(state)
    state.powers[0] = 3
    second, third = run(state), run(State(state.x, [2]))
    assert_same([first.x, second.x, third.x], [state.x**2, state.x**3, state.x**2])
    assert (second.powers, third.powers) == ([3], [2])


def test_a_static_field_may_not_change_in_a_loop_or_hold_a_tensor():
    with pytest.raises(sf.ShardingError, match="static fields"):
        sf.fori_loop(0, 2, lambda _, state: State(state.x, [3]), State(randn(4)))
    with pytest.raises(sf.ShardingError, match="static fields"):
        tree.map(torch.add, State(1), State(1, [3]))
    with pytest.raises(sf.ShardingError, match="holds an array"):
        tree.leaves(State(1, [randn(1)]))


@dataclasses.dataclass
class Settings:
    name: str = sf.tree.static(default="")


@dataclasses.dataclass
class Progress:
    w: torch.Tensor
    epoch: int = sf.tree.static(default=0)
    settings: Settings = dataclasses.field(default_factory=Settings, metadata={"static": True})
    activation: object = sf.tree.static(default=torch.relu)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_checkpoint_keeps_static_fields(tmp_path, name):
    sf.save(Progress(torch.tensor(1.0), 7, Settings("saved")), tmp_path / name)
    loaded = sf.load(tmp_path / name, Progress(torch.tensor(0.0)))
    assert loaded == Progress(torch.tensor(1.0), 7, Settings("saved"))


def test_a_simple_path_has_bare_keys():
    ((path, _),) = sf.tree.leaves_with_path({"layers": [None, dataclasses.make_dataclass("Layer", ["w"])(0)]})
    assert sf.tree.keystr(path, simple=True, separator="/") == "layers/1/w"


def test_is_leaf_may_take_the_path():
    tree, options = {"a": [1, 2], "b": [3]}, {"is_leaf": lambda path, _: len(path) == 1, "is_leaf_takes_path": True}
    pairs, structure = sf.tree.flatten_with_path(tree, **options)
    assert structure.unflatten(sum(leaf) for _, leaf in pairs) == {"a": 3, "b": 3}
    assert sf.tree.map_with_path(lambda _, leaf: len(leaf), tree, **options) == {"a": 2, "b": 1}


def test_a_defaultdict_is_sorted_as_a_dict_is():
    first, second = collections.defaultdict(int, b=1, a=5), collections.defaultdict(int, a=2, b=7)
    assert sf.tree.leaves(first) == [5, 1]
    sums = sf.tree.map(lambda x, y: x + y, first, second)
    assert (sums["a"], sums["b"], sums["c"]) == (7, 8, 0)
