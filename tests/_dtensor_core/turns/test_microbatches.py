"""`shard(microbatches=)` against the whole batch on one device."""

import chains
import pytest
import random_models
import torch
import torch.nn.functional as F
from harness import Ranks, assert_same, mesh_2x3, randn
from torch.func import grad_and_value

import shardfn as sf
from shardfn import P


def weights_of(count=3, width=6):
    return [randn(width, width, seed=at) / 2 for at in range(count)]


def features(weights, x):
    for w in weights:
        x = torch.tanh(x @ w)
    return x


def classifier(weights, x, labels):
    return F.cross_entropy(features(weights, x), labels)


def in_turns(fn, count, specs=None, **options):
    specs = specs or (P(), P("x"))
    return sf.shard(fn, mesh=mesh_2x3(), in_specs=specs, microbatches=count, fullgraph=True, **options)


@pytest.mark.parametrize("first", range(0, 16, 4))
def test_random_models_equal_one_device(first):
    assert random_models.failures(range(first, first + 4)) == []


@pytest.mark.slow
def test_random_models_equal_one_device_on_ranks():
    pool = Ranks(4)
    try:
        assert pool(random_models.failures, range(100, 106), 4) == [[]] * 4
    finally:
        pool.close()


@pytest.mark.slow
def test_random_chains_equal_one_device():
    assert chains.failures(range(15), ["turns"]) == []


@pytest.mark.parametrize(("rows", "count"), [(160, 4), (140, 3), (71, 2)], ids=["even", "uneven", "uneven-devices"])
def test_every_label_weighs_alike_in_one_pass_with_one_reduction(anywhere, rows, count):
    def run():
        args = weights_of(), randn(rows, 6), (torch.arange(rows) % 6).masked_fill(torch.arange(rows) < 50, -100)
        cut = in_turns(grad_and_value(classifier), count, (P(), P("x"), P("x")))
        assert_same(cut(*args), grad_and_value(classifier)(*args))
        plan = cut.plan(*args)
        assert plan.microbatches == count
        if rows % 2 == 0:
            assert plan.flops == 8 * (
                2 * rows // 2 * 6 * 6
            )  # three matmuls forward and five backward, on half the rows
            assert plan.bytes_sent < 2 * sum(w.nbytes for w in args[0])

    anywhere(run)


def test_a_turn_holds_its_share_of_the_activations():
    args = weights_of(8), randn(4096, 6)
    step = grad_and_value(lambda weights, x: features(weights, x).square().mean())
    assert in_turns(step, 8).plan(*args).peak_bytes < in_turns(step, 1).plan(*args).peak_bytes / 3


def test_a_contrastive_loss_runs_the_towers_twice():
    def contrast(weights, x, y):
        return F.cross_entropy(features(weights, x) @ features(weights, y).T, torch.arange(len(x)))

    args = weights_of(8, 32), randn(16, 32), randn(16, 32, seed=1)
    cut, whole = (sf.shard(grad_and_value(contrast), mesh=sf.make_mesh(1, "x"), microbatches=n) for n in (4, 1))
    assert_same(cut(*args), grad_and_value(contrast)(*args))
    assert cut.plan(*args).microbatches == 4
    assert 1.1 < cut.plan(*args).flops / whole.plan(*args).flops < 1.4


def test_the_batch_need_not_be_the_first_dim():
    def recurrent(weights, xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = features(weights, h + x)
        return h.square().mean()

    args, step = (weights_of(1), randn(3, 8, 6)), in_turns(grad_and_value(recurrent), 4, (P(), P(None, "x")))
    assert_same(step(*args), grad_and_value(recurrent)(*args))
    assert step.plan(*args).microbatches == 4


def test_batch_norm_in_every_layer_runs_whole_with_a_warning():
    def normed(weights, x):
        for w in weights:
            x = F.batch_norm(x @ w, None, None, training=True).tanh()
        return x.pow(3).mean()

    args = weights_of(), randn(8, 6)
    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 2 microbatches: .* at .*test_microbatches.py"):
        assert_same(in_turns(grad_and_value(normed), 2)(*args), grad_and_value(normed)(*args))


def test_the_warning_names_the_batch_norm_and_not_a_wider_layer_before_it():
    def normed(weights, x):
        for w in weights:
            x = F.batch_norm((x @ w.repeat(1, 4)).tanh() @ w.repeat(4, 1), None, None, training=True)
        return x.pow(3).mean()

    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 2 microbatches: aten.var_mean"):
        in_turns(grad_and_value(normed), 2).plan(weights_of(4), randn(64, 6))


def test_too_few_rows_make_fewer_turns_with_a_warning():
    args = weights_of(), randn(4, 6)
    with pytest.warns(sf.ShardingWarning, match="runs in 2 microbatches, not 5"):
        assert_same(in_turns(features, 5)(*args), features(*args))


def test_a_callback_sees_the_whole_batch_once():
    seen = []

    def watched(weights, x):
        h = features(weights, x)
        sf.debug.callback(seen.append, h)
        return features(weights, h).sum()

    args = weights_of(8), randn(8, 6)
    in_turns(watched, 2)(*args)
    assert_same(seen, [features(*args)])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_that_ignores_the_batch_counts_once(sign):
    def branching(weights, x):
        h = features(weights, x)
        return sf.cond(sign * weights[0].sum() > 0, lambda: (h @ weights[1]).sum(), lambda: weights[2].sum())

    args, step = (weights_of(), randn(8, 6)), in_turns(grad_and_value(branching), 4)
    assert_same(step(*args), grad_and_value(branching)(*args))
    assert step.plan(*args).microbatches == 4


def test_narrow_gradients_are_added_in_float32():
    weights, x = [w.bfloat16() for w in weights_of(1)], randn(1, 6).bfloat16().expand(1024, 6)
    step = torch.func.grad(lambda weights, x: features(weights, x).mean())
    assert_same(in_turns(step, 512)(weights, x), step(weights, x[:1]))


def test_experts_and_shard_map_are_cut_too():
    def mixture(params, x):
        weights, ids = (x @ params["router"]).softmax(-1).topk(2)
        found = sf.map_experts(lambda w, rows, ends: F.grouped_mm(rows, w, offs=ends), params["experts"], x, ids)
        x = x + (weights[..., None] * found).sum(1).tanh()
        x = sf.shard_map(torch.sin, in_specs=P("x"), out_specs=P("x"))(x) if hasattr(x, "mesh") else x.sin()
        return x.square().mean()

    args = {"router": torch.randn(8, 4), "experts": torch.randn(4, 8, 8) / 3}, torch.randn(12, 8)
    step = in_turns(grad_and_value(mixture), 3, ({"router": P(), "experts": P("x")}, P("x")))
    assert_same(step(*args), grad_and_value(mixture)(*args))
    assert step.plan(*args).microbatches == 3


@pytest.mark.slow
def test_turns_compile():
    def noisy(weights, x):
        return F.dropout(features(weights, x), 0.3).square().mean()

    results = []
    for options in ({"count": 1}, {"count": 2, "compile": True}):
        torch.manual_seed(0)
        results.append(sf.device_get(in_turns(grad_and_value(noisy), **options)(weights_of(1), randn(8, 6))))
    assert_same(*results)


@pytest.mark.parametrize("count", [0, 2.0, True, None])
def test_a_count_that_is_no_positive_integer_is_refused(count):
    with pytest.raises(sf.ShardingError, match="microbatches must be a positive integer"):
        sf.shard(features, microbatches=count)


@pytest.mark.filterwarnings("ignore::shardfn.ShardingWarning")
def test_a_sum_that_an_earlier_pass_has_finished_counts_once():
    """One norm's backward pass is needed in too many passes to be repeated, and its weight's gradient in the last."""

    def shared_norm(params, x):
        w, scale, shift = params
        first = (x @ w).tanh()
        h = first - first.mean(0)
        h = h * h.square().mean()
        return (F.layer_norm(h, (4,), scale, shift) * F.layer_norm(first, (4,), scale, shift)).sin().sum()

    args = [randn(4, 4), randn(4, seed=1), randn(4, seed=2)], randn(63, 4)
    step = in_turns(grad_and_value(shared_norm), 2, P())
    assert_same(step(*args), grad_and_value(shared_norm)(*args))
    assert step.plan(*args).microbatches == 2


@pytest.mark.filterwarnings("ignore:.*holds much of its batch whole")
def test_an_op_with_an_effect_does_not_overtake_an_earlier_one():
    seen = []

    @torch.library.custom_op("test_microbatches::plus_count", mutates_args=())
    def plus_count(x: torch.Tensor) -> torch.Tensor:
        return x + len(seen)

    plus_count.register_fake(torch.empty_like)

    def counting(weights, x):
        h = features(weights, x)
        sf.debug.callback(seen.append, h)
        return (h @ plus_count(weights[0])).sum()

    weights, x = weights_of(), randn(8, 6)
    step = in_turns(counting, 2)
    assert_same(step(weights, x), (features(weights, x) @ (weights[0] + 1)).sum())
    assert step.plan(weights, x).microbatches == 2


@pytest.mark.filterwarnings("ignore:.*holds much of its batch whole")
def test_the_devices_of_a_shard_map_are_not_taken_for_rows():
    def mixed(w, x, sin=torch.sin):
        return ((x @ w).tanh().cumsum(1) * sin(x)).cumsum(1) @ w

    args = randn(3, 3), randn(2, 3)
    step = in_turns(lambda w, x: mixed(w, x, sf.shard_map(torch.sin, in_specs=P("x"), out_specs=P("x"))), 2, P())
    assert_same(step(*args), mixed(*args))


def test_a_tensor_may_be_added_to_its_own_rows():
    def shuffled(x, index):
        h = x.tanh()
        return h.index_add(0, index, h).sum(1)

    args = randn(4, 6), torch.tensor([1, 1, 3, 0])
    assert_same(in_turns(shuffled, 1, P())(*args), shuffled(*args))
