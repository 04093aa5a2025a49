"""`switch`, `map`, `associative_scan` and the dynamic slices, against plain torch."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from harness import assert_same, mesh_2x3, randn, sharded, values_and_gradients
from torch.func import grad, jvp, vmap

import shardfn as sf
from shardfn import P

X = randn(12, 5)


def test_switch_clamps_its_index_on_every_call(driver, mesh):
    def branches(w):
        return [torch.sin, lambda x: x * w, torch.square]

    ours = sharded(grad(lambda w, x, i: sf.switch(i, branches(w), x).sum(), (0, 1)), driver, mesh, P(), P("x"), P())
    for index, taken in {-2: 0, 1: 1, 2: 2, 7: 2}.items():
        expected = grad(lambda w, x, taken=taken: branches(w)[taken](x).sum(), (0, 1))(X[0], X)
        assert_same(ours(X[0], X, torch.tensor(index)), expected)


def test_each_sample_and_each_device_takes_its_own_branch(mesh):
    branches, x = [torch.sin, torch.cos, torch.square], X[:3]
    expected = torch.stack([branch(row) for branch, row in zip(branches, x)])
    assert_same(vmap(lambda i, row: sf.switch(i, branches, row))(torch.arange(3), x), expected)
    by_device = sf.shard_map(lambda x: sf.switch(sf.axis_index("y"), branches, x), in_specs=P("y"), out_specs=P("y"))
    assert_same(sf.shard(by_device, fullgraph=True)(x), expected)
    assert_same(sf.switch(1, branches, x), x.cos())


@dataclasses.dataclass
class Row:
    x: torch.Tensor
    rest: None = None


@pytest.mark.parametrize("batch_size", [None, 0, 5])
def test_map_takes_trees_in_batches(batch_size, driver, mesh):
    def ours(w, x):
        return sf.map(lambda row: Row((row.x * w).softmax(0)), Row(x), batch_size=batch_size).x

    found = values_and_gradients(sharded(ours, driver, mesh, P("y"), P(None, "y")), (X[0], X))
    assert_same(found, values_and_gradients(lambda w, x: (x * w).softmax(1), (X[0], X)))


def products(x, reverse=False):
    """Matmuls don't commute, so these show the order of the operands."""
    found = torch.stack(list(itertools.accumulate(x.flip(0) if reverse else x, torch.matmul)))
    return found.flip(0) if reverse else found


@pytest.mark.parametrize("length", [1, 2, 3, 6, 7])
def test_associative_scan_keeps_the_order_along_any_dim(length):
    x = randn(length, 2, 2)
    assert_same(sf.associative_scan(torch.matmul, x, reverse=True), products(x, reverse=True))
    assert_same(sf.associative_scan(torch.add, x.movedim(0, -1), axis=-1), x.cumsum(0).movedim(0, -1))
    assert_same(jvp(vmap(lambda x: sf.associative_scan(torch.mul, x), 1), (x,), (x,))[0], x.cumprod(0).movedim(1, 0))


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_sends_only_the_totals_of_blocks(reverse, driver, mesh):
    x = randn(12, 2, 2)
    ours = sharded(lambda x: sf.associative_scan(torch.matmul, x, reverse), driver, mesh, P("y"))
    placed = sf.device_put(x, P("y"))
    with sf.count_collectives() as issued:
        ours(placed)
    assert [(c.kind, c.bytes) for c in issued] == [("all_gather", 2 * x[0].nbytes)]
    assert_same(values_and_gradients(ours, [x]), values_and_gradients(lambda x: products(x, reverse), [x]))


def test_associative_scan_takes_a_layout_that_is_yet_to_be_planned(mesh):
    ours = sf.shard(lambda x: sf.associative_scan(torch.maximum, x.sin()), in_specs=P("x"), fullgraph=True)
    assert_same(ours(X), X.sin().cummax(0).values)


def test_dynamic_slices_wrap_and_clamp_their_starts(driver, mesh):
    def ours(x, starts):
        window = sf.dynamic_slice(x, starts, (4, 2))
        return window, sf.dynamic_update_slice(x, window.sin(), (starts[0], 1))

    def plain(x, row, column):
        window, updated = x[row : row + 4, column : column + 2], x.clone()
        updated[row : row + 4, 1:3] = window.sin()
        return window, updated

    run = sharded(ours, driver, mesh, P("x", "y"), P())
    for given, meant in {(3, 1): (3, 1), (-5, 9): (7, 3), (-40, -1): (0, 3)}.items():
        expected = values_and_gradients(lambda x, meant=meant: plain(x, *meant), [X])
        assert_same(values_and_gradients(run, (X, torch.tensor(given))), expected)
        assert_same(list(ours(X, given)), expected[0])
    assert_same(sf.dynamic_slice(X, (-5, -2), (4, 2), allow_negative_indices=[False, True]), X[:4, 3:])


def test_dynamic_slices_take_a_loops_counter_and_a_devices_index(mesh):
    def body(x):
        own = sf.dynamic_slice_in_dim(x, 4 * sf.axis_index("y"), 4)

        def reverse(i, out):
            return sf.dynamic_update_slice_in_dim(out, sf.dynamic_slice_in_dim(own, i, 1, -1), -1 - i, 1)

        return sf.fori_loop(0, 5, reverse, torch.zeros_like(own))

    assert_same(sf.shard(sf.shard_map(body, in_specs=P(), out_specs=P("y")), fullgraph=True)(X), X.flip(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.switch(0, []), "at least one"),
        (lambda: sf.switch(torch.tensor(0.5), [print]), "whole number"),
        (lambda: sf.switch(0, [print, 1]), r"branches\[1\]"),
        (lambda: sf.map(print, X, batch_size=-1), "batch_size"),
        (lambda: sf.map(print, (X, X[:2]), batch_size=2), "differ"),
        (lambda: sf.associative_scan(torch.add, (X, X[:2])), "one length"),
        (lambda: sf.associative_scan(torch.add, X, axis=2), "dim 2"),
        (lambda: sf.associative_scan(lambda a, b: a.sum(0), X), "types that it takes"),
        (lambda: sf.dynamic_slice(X, (0,), (1, 1)), "2 start_indices"),
        (lambda: sf.dynamic_slice(X, (0, 0), (1, 6)), "does not fit"),
        (lambda: sf.dynamic_update_slice(X, X.float(), (0, 0)), "dtype"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(sf.ShardingError, match=message):
        call()


def _all_together():
    clipped = sf.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clamp(-1, 1),))

    def loss(x, key, index):
        noisy = sf.associative_scan(torch.add, clipped(x)) * sf.random.gamma(key, x.exp(), dtype=x.dtype)
        return sf.switch(index, [torch.sum, torch.mean], sf.dynamic_slice_in_dim(noisy, index, 7))

    with mesh_2x3():
        ours = sf.shard(sf.value_and_grad(loss), in_specs=(P("y", "x"), P(), P()), fullgraph=True)
        for index in torch.arange(2):
            args = X, sf.random.key(index), index
            assert_same(ours(*args), sf.value_and_grad(loss)(*args))


@pytest.mark.slow
def test_they_work_together_on_ranks(ranks):
    ranks(_all_together)


def test_forward_mode_passes_a_sharded_function_without_a_float_result(mesh):
    is_small = sf.shard(lambda x: x.abs().max() < 20, fullgraph=True)
    found = jvp(lambda x: sf.while_loop(is_small, lambda x: 30 * x, x), (X,), (X.cos(),))
    assert_same(found, (30 * X, 30 * X.cos()))


def test_loops_and_branches_take_jaxs_keywords():
    assert sf.while_loop(cond_fun=lambda n: n < 5, body_fun=lambda n: n + 2, init_val=0) == 6
    assert sf.fori_loop(lower=1, upper=4, body_fun=torch.mul, init_val=1) == 6
    assert_same(sf.cond(pred=False, true_fun=torch.sin, false_fun=torch.cos, operand=X), X.cos())
    assert sf.switch(1, [lambda _: 4, lambda _: 7], operand=None) == 7
    assert sf.device_get(x=sf.remat(fun=torch.neg)(torch.tensor(2.0))) == -2
    with pytest.raises(TypeError, match="both 'init_val' and 'init'"):
        sf.fori_loop(0, 1, torch.add, init=0, init_val=1)
    with pytest.raises(sf.ShardingError, match="both by position"):
        sf.cond(True, torch.add, torch.mul, X, operand=X)


def test_numpy_gives_predicates_and_reversed_rows():
    assert_same(sf.cond(np.float32(1) > 2, torch.sin, torch.cos, X), X.cos())
    assert_same(sf.map(torch.sin, X.numpy()[::-1]), X.flip(0).sin())
    assert_same(sf.grad(lambda x: x.sin().sum())(X.numpy()[::-1]), X.flip(0).cos())


def test_one_index_is_read_and_replaced(driver, mesh):
    def ours(x, i):
        column = sf.dynamic_index_in_dim(x, i, -1, keepdims=False)
        replaced = sf.dynamic_update_index_in_dim(x, sf.dynamic_update_index_in_dim(column, 7, i, 0), i - 1, -1)
        return sf.dynamic_index_in_dim(x, i), replaced

    expected = X.clone()
    expected[:, -3], expected[-2, -3] = X[:, -2], 7
    assert_same(sharded(ours, driver, mesh, P("x", "y"), P())(X, torch.tensor(-2)), (X[-2:-1], expected))


def test_switch_takes_a_module_list(driver, mesh):
    layers = torch.nn.ModuleList([torch.nn.Tanh(), torch.nn.ReLU()])
    ours = sharded(lambda i, x: sf.switch(i, layers, x), driver, mesh, P(), P("x"))
    assert_same(ours(torch.tensor(1), X), X.relu())
    with pytest.raises(sf.ShardingError, match="whole number"):
        sf.switch(np.array(0.5), layers, X)


@pytest.mark.parametrize(
    "identity", [lambda x: sf.switch(3, [lambda x: x], x), lambda x: sf.map(lambda row: row, x, batch_size=12)]
)
def test_a_write_into_a_result_leaves_the_operand_alone(identity):
    x = X.clone()
    assert_same(identity(x).neg_(), -X)
    assert_same(x, X)
