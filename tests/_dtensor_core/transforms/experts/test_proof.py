"""Rows travel if the rules show that the experts' function keeps rows and experts apart. Either way the result is one
device's."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import DRIVERS, assert_same, mesh_2x3, randn, sharded, values_and_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardfn as sf
from shardfn import P

TOKENS = P(("x", "y"))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def arguments():
    """As many rows as a row has features, so that no size tells the two apart. Each expert has two copies."""
    ids = torch.randint(6, (8, 2), generator=torch.Generator().manual_seed(0))
    return randn(6, 16, 16).float() / 4, randn(8, 16, seed=1).float(), ids


def mm(rows, w, ends):
    return F.grouped_mm(rows, w, offs=ends)


def number(rows, ends):
    return torch.searchsorted(ends, torch.arange(len(rows), dtype=ends.dtype), right=True)


def with_gradient(change):
    class Changed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: change(grad))

    return Changed.apply


doubled, clipped = with_gradient(lambda grad: 2 * grad), with_gradient(lambda grad: grad.clamp(-0.1, 0.1))
normalised = with_gradient(lambda grad: grad / grad.abs().max())


def quantised(w, dims):
    scale = w.abs().amax(dims, keepdim=True) / 127
    return w + ((w / scale).round() * scale - w).detach()


def gated(w, rows, ends):
    gate, up = mm(rows, w, ends).chunk(2, -1)
    return F.silu(gate) * up.clamp(-1, 1)


def in_place(w, rows, ends):
    out = mm(rows.mul_(2), w, ends).clone()
    out[:, :4] += 1
    return out.relu_()


def heads(w, rows, ends):
    return mm(rows, w, ends).reshape(len(rows) * 4, 4).softmax(-1).view(len(rows), 2, -1)


ROW_WISE = {
    "gated": gated,
    "in place": in_place,
    "heads among the rows": heads,
    "transposed": lambda w, rows, ends: F.grouped_mm(w, rows.t(), offs=ends).t(),
    "a bias": lambda w, rows, ends: mm(rows, w, ends) + w[:, 0].index_select(0, number(rows, ends)),
    "a gather": lambda w, rows, ends: rows * w[:, 0].gather(0, number(rows, ends)[:, None].expand(-1, 16)),
    "buckets": lambda w, rows, ends: rows * w[torch.bucketize(torch.arange(len(rows)), ends, right=True), 1],
    "norms": lambda w, rows, ends: F.rms_norm(F.layer_norm(mm(rows, w, ends), [16]) + 1, [16]),
    "the counts of all rows and experts": lambda w, rows, ends: mm(rows, w, ends) * len(w) / len(rows),
    "constants": lambda w, rows, ends: mm(rows, w, ends) * torch.tensor([1.0, 2.0] * 8) + torch.arange(16),
    "columns of ones": lambda w, rows, ends: torch.cat([mm(rows, w, ends), rows.new_ones(len(rows), 4)], 1),
    "a scale for each expert": lambda w, rows, ends: mm(rows, quantised(w, (1, 2)), ends),
    "weights made of weights": lambda w, rows, ends: mm(rows, w.clamp(-0.3, 0.3) + w.tanh() @ w / 2, ends),
    "gradients of its own": lambda w, rows, ends: clipped(mm(rows, doubled(w), ends)),
    "a checkpoint": lambda *args: checkpoint(gated, *args, use_reentrant=False),
    "no weight": lambda w, rows, ends: rows.sin(),
}


def by_group(fn):
    def run(w, rows, ends):
        return torch.cat([fn(w[at], group) for at, group in enumerate(rows.tensor_split(ends[:-1].tolist()))])

    return run


def centred_by_expert(w, rows, ends):
    ids = number(rows, ends)
    return rows - rows.new_zeros(len(w), 16).index_add(0, ids, rows)[ids]


NOT_SHOWN = {
    "the expert's number": lambda w, rows, ends: mm(rows, w, ends) * (1 + 1e-2 * number(rows, ends)[:, None]),
    "the number as the result": lambda w, rows, ends: number(rows, ends),
    "a table by number": lambda w, rows, ends: rows * torch.tensor([1.0, 1, 1, 1, 1, 2])[number(rows, ends), None],
    "the next expert": lambda w, rows, ends: mm(rows, w.roll(1, 0), ends),
    "a shared expert": lambda w, rows, ends: mm(rows, w + w[0], ends),
    "a search from the left": lambda w, rows, ends: w[torch.searchsorted(ends, torch.arange(len(rows))), 0] * rows,
    "offsets of its own": lambda w, rows, ends: mm(rows, w, torch.tensor([1, 2, 3, 4, 5, 16], dtype=torch.int32)),
    "one scale for all": lambda w, rows, ends: mm(rows, quantised(w, (0, 1, 2)), ends),
    "the position": lambda w, rows, ends: rows * torch.arange(len(rows))[:, None],
    "the identity matrix": lambda w, rows, ends: rows + torch.eye(len(rows)),
    "a triangle": lambda w, rows, ends: rows.tril(),
    "the row before": lambda w, rows, ends: rows.roll(1, 0),
    "a running sum": lambda w, rows, ends: rows.cumsum(0),
    "the transpose": lambda w, rows, ends: rows + rows.t(),
    "products of rows": lambda w, rows, ends: rows @ rows.t(),
    "pairs of rows": lambda w, rows, ends: rows.view(8, 32).softmax(1).view(16, 16),
    "the largest row": lambda w, rows, ends: rows / rows.abs().max(),
    "the mean of a group": centred_by_expert,
    "the size of a group": lambda w, rows, ends: rows / ends.diff(prepend=ends.new_zeros(1))[number(rows, ends), None],
    "a gradient over all rows": lambda w, rows, ends: normalised(mm(rows, w, ends)),
    "a weight's clipped gradient": lambda w, rows, ends: mm(rows, clipped(w), ends),
    "a weight's gradient with a constant": lambda w, rows, ends: mm(rows, with_one_more(w), ends),
}
with_one_more = with_gradient(lambda grad: grad + 1)


def check(fn, routed, drivers=DRIVERS):
    layer = functools.partial(sf.map_experts, fn)
    expected = values_and_gradients(layer, arguments())
    for driver in drivers:
        run = sharded(layer, driver, mesh_2x3(), P("y"), TOKENS, TOKENS)
        warns = contextlib.nullcontext() if routed else pytest.warns(sf.ShardingWarning, match="global tensors")
        with warns, sf.count_collectives() as log:
            assert_same(values_and_gradients(run, arguments()), expected, **CLOSE)
        assert any(collective.kind == "ragged_all_to_all" for collective in log) == routed


@pytest.mark.parametrize("name", ROW_WISE)
def test_rows_travel_through_a_function_that_is_row_wise(name):
    check(ROW_WISE[name], routed=True, drivers=["eager"])


@pytest.mark.parametrize("name", NOT_SHOWN)
def test_any_other_runs_on_global_tensors(name):
    check(NOT_SHOWN[name], routed=False, drivers=["eager"])


def check_both_kinds():
    check(ROW_WISE["a bias"], routed=True)
    check(ROW_WISE["gradients of its own"], routed=True)
    check(NOT_SHOWN["the expert's number"], routed=False)


def test_both_drivers_and_all_ranks_decide_alike(anywhere):
    anywhere(check_both_kinds)


def test_a_function_may_read_the_offsets_on_the_host():
    check(by_group(lambda w, rows: rows @ w / max(len(rows), 1)), routed=False, drivers=["eager"])


def test_side_effects_happen_once_and_with_real_tensors(driver, mesh):
    def run(w, x, ids):
        seen, counts = [], w.new_zeros(6)

        def noting(w, rows, ends):
            seen.append(rows.sum())
            return rows

        def counting(counts, rows, ends):
            counts += ends
            return rows

        return sf.map_experts(noting, w, x, ids), sf.map_experts(counting, counts + 0 * w[:, 0, 0], x, ids), seen

    with pytest.warns(sf.ShardingWarning, match="changes seen|writes to one of its inputs") as caught:
        assert_same(sharded(run, driver, mesh, P("y"), TOKENS, TOKENS)(*arguments()), run(*arguments()), **CLOSE)
    assert len(caught) == 2


def test_dropout_draws_anew_on_each_call(driver, mesh):
    layer = functools.partial(sf.map_experts, lambda w, rows, ends: F.dropout(rows))
    run = sharded(layer, driver, mesh, P("y"), TOKENS, TOKENS)
    with pytest.warns(sf.ShardingWarning, match="draws random numbers"):
        assert not torch.equal(run(*arguments()), run(*arguments()))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(arguments()[0]), nn.Parameter(torch.ones(6))
        self.scale = 1.0

    def feed_forward(self, params, rows, ends):
        return mm(rows, params[0], ends).sin() * self.scale

    def forward(self, x, ids):
        return sf.map_experts(self.feed_forward, (self.weight, self.unused), x, ids).sum()


@pytest.mark.slow
def test_each_layer_uses_its_own_setting_and_is_freed(driver, mesh):
    run = sf.shard(lambda layer, *args: layer(*args), fullgraph=True) if driver == "shard" else Experts.__call__
    first, second = (sf.shard_module(Experts(), {"*": P("y")}) for _ in range(2))
    run(first, *arguments()[1:]).backward()
    first.scale = 5.0
    assert_same(run(second, *arguments()[1:]), Experts()(*arguments()[1:]), **CLOSE)
    assert first.unused.grad is None
    alive = weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None


def test_a_second_derivative_sees_the_setting_of_its_own_call(mesh):
    def second(layer):
        loss = layer(*arguments()[1:])
        layer.scale = 5.0
        (first,) = torch.autograd.grad(loss, layer.weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), layer.weight)

    with pytest.warns(sf.ShardingWarning, match="first derivatives"):
        assert_same(second(sf.shard_module(Experts(), {"*": P("y")})), second(Experts()), rtol=1e-3, atol=1e-3)
