import numpy as np
import pytest
import torch
from harness import assert_same, mesh_2x3, randn

import shardfn as sf
from shardfn import P

TREE = {"layers": [{"w": torch.ones(4, 6), "b": torch.ones(6)}], "count": 3}


@pytest.mark.parametrize("place", [sf.device_put, sf.with_sharding_constraint])
@pytest.mark.parametrize(
    ("specs", "words"),
    [
        (P("x", "y"), ["tree['layers'][0]['b']", "(6,)", "P('x', 'y')", "Mesh(x=2, y=3", "at most one"]),
        (P("xx"), ["tree['layers'][0]['w']", "(4, 6)", "P('xx')", "Mesh(x=2, y=3", "Did you mean 'x'?"]),
        (P(unreduced="z"), ["no axis 'z'"]),
        ({"layer": P(), "count": None}, ["'layer'", "Did you mean 'layers'?"]),
        ({"layers": [P(), P()], "count": None}, ["tree['layers']", "one spec for each entry"]),
        ({"layers": [{"w": ("x", None), "b": P()}], "count": None}, ["['w']", "(4, 6)", "P(...)"]),
        (3, ["Write a PartitionSpec"]),
        (sf.AUTO, ["in_specs of `shard`"]),
    ],
    ids=["too-long", "misspelt", "unreduced", "key", "length", "tuple", "number", "auto"],
)
def test_a_bad_spec_is_refused_with_its_path_shape_mesh_and_fix(mesh, place, specs, words):
    with pytest.raises(sf.ShardingError) as raised:
        place(TREE, specs)
    assert [word for word in words if word not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sf.device_put(np.array(["a", "b"]), P("x")), "no tensor can hold"),
        (lambda: sf.make_array_from_callback((2,), P("x"), lambda at: [[1], [0.5]][at[0].start]), "Give dtype="),
        (lambda: sf.device_put(torch.eye(2).to_sparse(), P("x")), "dense"),
        (lambda: sf.device_put(torch.nn.Linear(2, 2), P("x")), "shard_module"),
        (lambda: sf.from_local([1.0], P("x")), "one tensor"),
        (lambda: sf.from_local(sf.device_put(torch.ones(2), P()), P("x")), "device_put"),
        (lambda: sf.from_local(torch.ones(2), P("x"), (4,)), "local_index"),
        (lambda: sf.from_local(torch.ones(2), P("x"), (2.0,)), "sizes"),
        (lambda: sf.typeof(3), "takes a tensor"),
    ],
)
def test_what_cannot_be_placed_is_refused(mesh, call, words):
    with pytest.raises(sf.ShardingError, match=words):
        call()


def test_a_bare_spec_without_a_mesh_says_how_to_give_one():
    with pytest.raises(sf.ShardingError, match="set_mesh"):
        sf.device_put(torch.ones(2), P("x"))


def test_a_bare_spec_falls_back_on_the_tensors_own_mesh():
    x = sf.device_put(torch.ones(6), sf.NamedSharding(mesh_2x3(), P("x")))
    assert sf.device_put(x, P("y")).sharding == sf.NamedSharding(x.mesh, P("y"))


def test_lists_serve_for_tuples_names_for_specs_and_none_leaves_a_subtree(mesh):
    a, b, plain, number = sf.device_put((*[torch.ones(6)] * 3, 7), ["x", P(["y", "x"]), None, P()])
    assert (a.spec, b.spec, type(plain), number) == (P("x"), P(("y", "x")), torch.Tensor, 7)


def test_device_put_copies(mesh):
    plain = torch.zeros(6)
    sf.device_put(plain, P()).add_(1)
    assert not plain.any()


@pytest.mark.parametrize("rows", [12, 7, 2], ids=["even", "uneven", "empty-blocks"])
def test_from_local_builds_the_whole_and_returns_each_rank_its_gradient(anywhere, rows):
    def run():
        sharding, full = sf.NamedSharding(mesh_2x3(), P("y")), randn(rows, 3)
        index = sharding.local_index(full.shape)
        block = full[index].clone().requires_grad_()
        with sf.count_collectives(limit=0):
            x = sf.from_local(block, sharding, None if rows == 12 else full.shape)
        x.square().sum().backward()
        assert_same((x, block.grad), (full, 2 * full[index]))

    anywhere(run)


def test_device_put_copies_numpy_arrays(mesh):
    array = np.arange(12.0).reshape(4, 3)
    placed = sf.device_put({"plain": array, "reversed": array[::-1]}, P("x", "y"))
    expected = torch.tensor(array)
    array += 1
    assert_same(placed, {"plain": expected, "reversed": expected.flip(0)})


def _from_a_callback():
    whole, asked = randn(7, 5), []
    sharding = sf.NamedSharding(mesh_2x3(), P("y"))
    x = sf.make_array_from_callback(whole.shape, sharding, lambda index: asked.append(index) or whole[index].numpy())
    assert (x.sharding, sharding.shard_shape(whole.shape)) == (sharding, (3, 5))
    assert asked == list({str(shard.index): shard.index for shard in x.addressable_shards}.values())
    assert_same(x, whole)
    traced = sf.shard(lambda w: sf.make_array_from_callback(w.shape, sharding, lambda i: 2 * w[i]), fullgraph=True)
    assert_same(traced(whole), 2 * whole)
    with pytest.raises(sf.ShardingError, match="has shape"):
        sf.make_array_from_callback(whole.shape, sharding, lambda index: whole)


def test_a_process_asks_its_callback_once_for_each_of_its_blocks(anywhere):
    anywhere(_from_a_callback)


def test_meshes_and_placements_take_jaxs_keywords():
    mesh = sf.make_mesh(axis_shapes=(2, 3), axis_names=("x", "y"))
    assert sf.AbstractMesh(axis_sizes=(2, 3), axis_names=("x", "y")).shape == mesh.shape
    x = sf.device_put(x=torch.arange(6), device=sf.NamedSharding(mesh, P("x")))
    assert x.spec == P("x")
    assert sf.reshard(xs=x, out_shardings=P("y")).spec == sf.with_sharding_constraint(x=x, shardings=P("y")).spec
