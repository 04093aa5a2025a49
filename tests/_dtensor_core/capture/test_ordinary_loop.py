"""`zero_grad`, `backward`, clipping and `optimizer.step()` inside `shard`."""

import collections
import copy
import json
import math
import numbers
import pickle
import types
import typing
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from harness import assert_same, mesh_2x3, randn
from torch import nn, optim

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.jit.entry import Entry

RULES = {"0.weight": P("y", "x"), "0.bias": P("y"), "2.weight": P("x", "y")}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def train(make_optimizer, sharded, make_schedule=None, steps=6, **options):
    model = sf.shard_module(mlp(), RULES) if sharded else mlp()
    optimizer = make_optimizer(model)
    schedule = (make_schedule or partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4))(optimizer)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss, norm

    step, seen = sf.shard(step, in_specs=P("x"), **options) if sharded else step, []
    for seed in range(steps):
        seen.append([value.detach() for value in step(randn(9, 5, seed=seed))])
        schedule.step()
    return model, optimizer, (seen, dict(model.state_dict()), optimizer.state_dict()["state"])


def of(kind, **options):
    return lambda model: kind(model.parameters(), lr=0.05, **options)


OPTIMIZERS = {
    "SGD": of(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "AdamW": of(optim.AdamW),
    "Adam": of(optim.Adam, amsgrad=True, weight_decay=0.1, foreach=True),
    "RMSprop": of(optim.RMSprop, momentum=0.5, centered=True),
    "Adagrad": of(optim.Adagrad, lr_decay=0.1),
    "Adadelta": of(optim.Adadelta),
    "Adamax": of(optim.Adamax),
    "NAdam": of(optim.NAdam),
    "RAdam": of(optim.RAdam),
    "ASGD": of(optim.ASGD),
    "Rprop": of(optim.Rprop),
    "a tensor rate": lambda model: optim.AdamW(model.parameters(), torch.tensor(0.05)),
    "Muon": lambda model: optim.Muon([model[0].weight, model[2].weight], lr=0.05),
}
MORE_TRACES = {"SGD": 2, "a tensor rate": 2, "RAdam": 2, "ASGD": 3, "Muon": 2}
"""The first two get their state in the first step, the next two branch on the step, and Muon clears no bias."""


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_one_device_and_a_schedule_causes_no_trace(mesh, traces, name):
    tolerance = 2e-2 if name == "Muon" else 1e-12  # Muon works in bfloat16
    actual, expected = (train(OPTIMIZERS[name], sharded, fullgraph=True)[2] for sharded in (True, False))
    assert_same(actual, expected, rtol=tolerance, atol=tolerance)
    assert len(traces) == MORE_TRACES.get(name, 1)


def test_a_numpy_rate_keeps_its_own_precision(mesh):
    def run(sharded):
        make = of(optim.AdamW, weight_decay=np.float32(0.1), eps=1e-3)
        return train(lambda model: with_rate(make(model)), sharded, lambda _: mock.Mock(), fullgraph=True)[2]

    def with_rate(optimizer):
        optimizer.param_groups[0]["lr"] = np.float32(0.05)
        return optimizer

    assert_same(run(True), run(False), rtol=1e-12, atol=1e-12)


def test_a_schedule_of_the_betas_causes_no_trace(mesh, traces):
    schedule = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10)
    actual, expected = (train(OPTIMIZERS["AdamW"], sharded, schedule, fullgraph=True)[2] for sharded in (True, False))
    assert_same(actual, expected, rtol=1e-5, atol=1e-5)
    assert len(traces) == 1


@pytest.mark.slow
def test_on_ranks_state_has_its_parameters_spec_and_is_updated_in_place(ranks):
    def run():
        with mesh_2x3():
            model, optimizer, actual = train(OPTIMIZERS["AdamW"], True, fullgraph=True)
            assert_same(actual, train(OPTIMIZERS["AdamW"], False)[2], rtol=1e-5, atol=1e-5)
            assert all(optimizer.state[p]["exp_avg"].spec == p.spec for p in model.parameters())
            assert all(type(group["lr"]) is float and not group["fused"] for group in optimizer.param_groups)

    ranks(run)


def test_an_optimizer_that_reads_values_runs_op_by_op(mesh):
    with pytest.warns(sf.ShardingWarning, match="op by op"):
        actual = train(of(optim.Adafactor), True)[2]
    assert_same(actual, train(of(optim.Adafactor), False)[2])


def test_a_rate_that_the_function_itself_reads_is_not_frozen(mesh):
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5)
    read = sf.shard(lambda x: (x * optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["lr"] > 0.3))
    for rate in (0.5, 0.25, 0.4):
        optimizer.param_groups[0]["lr"] = rate
        assert_same(read(randn(3)), (randn(3) * rate, rate > 0.3))


def test_two_optimizers_take_turns_in_one_step(mesh):
    def run(sharded):
        model = sf.shard_module(mlp(), RULES) if sharded else mlp()
        average = copy.deepcopy(model).requires_grad_(False)
        optimizers = [optim.Adam(model[0].parameters(), 0.1), optim.SGD(model[2].parameters(), 0.1)]

        def step(x):
            for optimizer in optimizers:
                model(x).square().mean().backward()
                optimizer.step()
                model.zero_grad()
            for mean, weight in zip(average.parameters(), model.parameters()):
                mean.lerp_(weight.detach(), 0.5)

        step = sf.shard(step, in_specs=P("x"), fullgraph=True) if sharded else step
        for seed in range(3):
            step(randn(9, 5, seed=seed))
        return dict(model.state_dict()), dict(average.state_dict())

    assert_same(run(True), run(False))


def test_a_step_that_fails_loses_nothing(mesh):
    model = sf.shard_module(nn.Embedding(6, 4), {"weight": P("y")})
    optimizer = optim.AdamW(model.parameters())

    @sf.shard(fullgraph=True)
    def step(ids):
        optimizer.zero_grad()
        model(ids).square().sum().backward()
        optimizer.step()

    step(torch.tensor([1, 2])), step(torch.tensor([1, 2]))
    before = sf.device_get(copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])))
    with pytest.raises((IndexError, RuntimeError)):
        step(torch.tensor([1, 99]))
    assert_same((model.state_dict(), optimizer.state_dict()["state"]), before)


@pytest.mark.parametrize("rules", [{"*": P()}, {"*.weight": P("x")}], ids=["replicated", "split"])
@pytest.mark.parametrize("way", ["eager", "backward outside", "backward inside"])
def test_no_sync_reduces_once(mesh, way, rules):
    plain, batches = mlp(), [randn(4096, 5, seed=seed) for seed in range(3)]
    model = sf.shard_module(mlp(), rules)
    accumulate = {
        "eager": lambda x: model(x).square().mean().backward(),
        "backward outside": lambda x, f=sf.shard(lambda x: model(x).square().mean()): f(x).backward(),  # noqa: B008
        "backward inside": sf.shard(lambda x: model(x).square().mean().backward()),
    }[way]
    with sf.no_sync(), sf.count_collectives() as log:
        for x in batches[:-1]:
            accumulate(sf.device_put(x, P("x")))
    assert [c for c in log if c.kind in ("all_reduce", "reduce_scatter") and c.bytes > 8] == []
    accumulate(sf.device_put(batches[-1], P("x")))
    for x in batches:
        plain(x).square().mean().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    if way != "backward inside":
        assert [p.grad.spec for p in model.parameters()] == [p.spec for p in model.parameters()]


def test_no_sync_changes_the_plan_only_of_a_model_whose_sum_is_pending(mesh):
    x, models = randn(4096, 5), [sf.shard_module(mlp(), {}) for _ in range(2)]
    losses = [sf.shard(lambda x, model=model: model(x).square().sum(), in_specs=P("x")) for model in models]
    usual = losses[0].plan(x).bytes_sent
    with sf.no_sync():
        losses[0](x).backward()
    assert losses[0].plan(x).bytes_sent < usual == losses[1].plan(x).bytes_sent
    models[0].zero_grad()
    assert losses[0].plan(x).bytes_sent == usual


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, key: cache.index_copy_(1, at, key),
        lambda cache, at, key: cache.__setitem__((slice(None), at), key),
        lambda cache, at, key: cache[:, 5:6].copy_(key),
    ],
    ids=["index_copy", "index_put", "slice"],
)
def test_a_write_into_a_cache_happens_in_place(mesh, write):
    plain, key, at = randn(6, 1024, 4), randn(6, 1, 4, seed=1), torch.tensor([5])
    cache = sf.device_put(plain, P("y"))
    row, blocks = cache[:, 5], [shard.data.data_ptr() for shard in cache.addressable_shards]
    step = sf.shard(lambda cache, at, key: (write(cache, at, key), cache.sum(1))[1], in_specs=(None, None, P("y")))
    with torch.profiler.profile(profile_memory=True) as profile:
        total = step(cache, at, key)
    write(plain, at, key)
    assert_same((total, cache, row), (plain.sum(1), plain, plain[:, 5]))
    assert [shard.data.data_ptr() for shard in cache.addressable_shards] == blocks
    assert max(event.cpu_memory_usage for event in profile.events()) < plain.nbytes / 3


@pytest.mark.parametrize(("reduce_dtype", "itemsize"), [(None, 4), (torch.bfloat16, 2)])
def test_under_autocast_a_gradient_is_reduced_in_the_dtype_asked_for(mesh, reduce_dtype, itemsize):
    layer, x = sf.shard_module(nn.Linear(64, 64, bias=False), {}), randn(4096, 64).float()

    def loss_of(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x).float().square().sum()

    f = sf.shard(loss_of, in_specs=P("x"), reduce_dtype=reduce_dtype)
    assert sum(c.bytes for c in f.plan(x).collectives if c.phase == "backward") == 64 * 64 * itemsize
    f(x).backward()
    weight = layer.weight.detach().full_tensor()
    expected = 2 * (x @ weight.T).T @ x
    assert layer.weight.grad.dtype == torch.float32
    assert (layer.weight.grad.full_tensor() - expected).norm() < 0.02 * expected.norm()


@torch.no_grad()
def test_a_warm_decoding_step_copies_no_cache_and_sends_only_all_reduces(mesh, traces):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)).eval()
    rules = {"*.[qkv]_proj.*": P("x"), "*.gate_proj.*": P("x"), "*.up_proj.*": P("x")}
    model = sf.shard_module(copy.deepcopy(plain), rules | {"*.o_proj.*": P(None, "x"), "*.down_proj.*": P(None, "x")})
    whole, cache = (transformers.StaticCache(plain.config, max_cache_len=2048) for _ in range(2))
    step = sf.shard(lambda ids: model(ids, past_key_values=cache).logits, out_specs=P(), fullgraph=True)
    prompt, *tokens = torch.randint(32, (1, 8)).split([4, 1, 1, 1, 1], 1)
    plain(prompt, past_key_values=whole), model(prompt, past_key_values=cache)
    for token in tokens[:-1]:
        assert_same(step(token), plain(token, past_key_values=whole).logits, atol=1e-5, rtol=1e-4)
    with torch.profiler.profile(profile_memory=True) as profile, sf.count_collectives() as log:
        logits = step(tokens[-1])
    assert_same(logits, plain(tokens[-1], past_key_values=whole).logits, atol=1e-5, rtol=1e-4)
    assert [collective.kind for collective in log] == ["all_reduce"] * 4 and len(traces) == 1
    block = cache.layers[0].keys.addressable_shards[0].data
    assert max(event.self_cpu_memory_usage for event in profile.events()) < block.nbytes / 2


def inverse_or_zero(number):
    try:
        return 1 / number
    except ZeroDivisionError:
        return 0.0


USES_OF_A_RATE = {
    "returned": lambda rate, x: {"lr": rate, "twice": 2 * rate},
    "isinstance": lambda rate, x: x + isinstance(rate, float) + isinstance(rate, numbers.Real),
    "arithmetic": lambda rate, x: (rate * x, x * rate, rate - x, rate / x, x / rate, x + rate**2, x * (1 // rate)),
    "integers": lambda rate, x: x.long() * rate,
    "a scalar": lambda rate, x: rate * x.sum().half(),
    "constructors": lambda rate, x: (torch.tensor(rate), torch.full((2,), rate), x.clone().fill_(rate)),
    "keywords": lambda rate, x: (x.add(x, alpha=rate), x.clamp(max=rate), torch.lerp(x, -x, rate, out=x * 1)),
    "a gradient": lambda rate, x: torch.func.grad(lambda x: (x * rate).square().sum())(x),
    "a loop": lambda rate, x: sf.fori_loop(0, 3, lambda _, x: x * rate, x),
    "a list": lambda rate, x: torch.tensor([rate, 1.0]),
    "equal classes": lambda rate, x: x + (type(rate) in (int, float)) + float(len(type(x).__name__) > 0),
    "in an object": lambda rate, x: vars(types.SimpleNamespace(rate=copy.deepcopy(rate))),
}
USES_THAT_PIN_A_RATE = {
    "type": lambda rate, x: x + (type(rate) is float),
    "the type of a float": lambda rate, x: x + (type(rate) is type(1.0)),  # noqa: UP003
    "a fallback to text": lambda rate, x: json.dumps({"lr": rate}, default=str),
    "a caught error": lambda rate, x: x * inverse_or_zero(rate - 0.5),
    "math": lambda rate, x: x * math.log(rate) + rate.is_integer() + int(10 * rate),
    "text": lambda rate, x: (f"{rate:.2f}", str(rate), json.dumps({"lr": rate})),
    "numpy": lambda rate, x: x * float(np.sqrt(rate) + np.float32(2) * rate),
    "pickle": lambda rate, x: pickle.loads(pickle.dumps(rate)),
    "other ops": lambda rate, x: (nn.functional.leaky_relu(x, rate), x > rate, rate**x),
    "vmap": lambda rate, x: torch.func.vmap(lambda x: x * rate)(x),
    "a derivative": lambda rate, x: torch.func.grad(lambda x: x.add(x.sin(), alpha=rate).pow(2).sum())(x),
}


@pytest.mark.parametrize("name", USES_OF_A_RATE | USES_THAT_PIN_A_RATE)
def test_a_rate_is_a_float_wherever_it_goes(mesh, traces, name):
    use, x = (USES_OF_A_RATE | USES_THAT_PIN_A_RATE)[name], randn(6).float()
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5)

    def read(x):
        return use(optimizer.param_groups[0]["lr"], x)

    sharded = sf.shard(read, in_specs=P("x"), fullgraph=True)
    for rate in (0.5, 0.3, 0.1):
        optimizer.param_groups[0]["lr"] = rate
        for actual, expected in zip(*map(sf.tree.leaves, sf.device_get((sharded(x), read(x)))), strict=True):
            if isinstance(expected, torch.Tensor):
                torch.testing.assert_close(actual, expected)
            else:
                assert (type(actual), actual) == (type(expected), expected)
    assert len(traces) == 1 or name in USES_THAT_PIN_A_RATE


def test_a_step_that_changes_one_entry_of_a_group_leaves_the_others(mesh, traces):
    optimizer = optim.Adam([nn.Parameter(torch.ones(1))], lr=0.5, eps=1.0)
    (group,) = optimizer.param_groups
    weights = group["params"]

    @sf.shard(fullgraph=True)
    def halve_epsilon():
        optimizer.param_groups[0]["eps"] *= 0.5

    for rate in (0.5, 0.3, 0.1):
        group["lr"], group["betas"] = rate, (rate, 0.9)
        halve_epsilon()
        assert (group["lr"], group["betas"]) == (rate, (rate, 0.9))
    assert type(group["eps"]) is float and group["eps"] == 0.125 and group["params"] is weights and len(traces) == 1


def test_the_state_is_what_one_device_would_hold(mesh):
    model, optimizer, _ = train(OPTIMIZERS["AdamW"], True, fullgraph=True)
    assert [(type(state["step"]), state["step"].item()) for state in optimizer.state.values()] == [
        (torch.Tensor, 6)
    ] * 4
    assert optimizer.state[model[0].weight]["exp_avg"].spec == model[0].weight.spec


def test_a_pipeline_reads_the_present_rate():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5)
    weights, x = [randn(4, 4, seed=seed) for seed in range(2)], randn(4, 4)

    def loss_of(weights, x):
        return ((x @ weights[0]).tanh() @ weights[1] * optimizer.param_groups[0]["lr"]).square().mean()

    with sf.make_mesh(2, "pp"):
        pipe = sf.pipeline(loss_of, axis="pp", microbatches=2)
        placed = pipe.place(weights, x)
        for rate in (0.5, 0.3):
            optimizer.param_groups[0]["lr"] = rate
            assert_same(pipe(placed, x)[1], loss_of(weights, x))


@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9)], ids=["AdamW", "SGD"])
def test_the_plan_of_the_first_step_counts_the_state(mesh, kind):
    model = sf.shard_module(nn.Sequential(*[nn.Linear(96, 96) for _ in range(4)]), {"*": P("x")})
    optimizer, x = kind(model.parameters()), torch.randn(512, 96)

    @sf.shard(in_specs=P("x"))
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    first = step.plan(x).peak_bytes
    assert not optimizer.state
    step(x)
    assert step.plan(x).peak_bytes == pytest.approx(first, rel=0.05)


def test_foreach_ops_stay_one_call_for_all_weights():
    with sf.make_mesh(1, "x"):
        model = sf.shard_module(nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)]), {"*": P("x")})
        optimizer = optim.AdamW(model.parameters(), foreach=True)

        @sf.shard(fullgraph=True)
        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        x = torch.randn(4, 8)
        step(x), step(x)
        old_grad, memory = weakref.ref(model[0].weight.grad), model[0].weight.addressable_shards[0].data.data_ptr()
        with torch.profiler.profile() as profile:
            step(x)
    calls = collections.Counter(event.name for event in profile.events() if event.cpu_parent is None)
    assert (calls["aten::_foreach_addcdiv_"], calls["aten::_foreach_norm"], calls["aten::copy_"]) == (1, 1, 0)
    assert old_grad() is None and model[0].weight.addressable_shards[0].data.data_ptr() == memory


def test_a_step_that_looks_at_the_state_or_the_old_gradients_sees_what_one_device_does(mesh):
    def run(model, wrap):
        optimizer = optim.AdamW(model.parameters())

        def step(x):
            seen = len(optimizer.state), model[0].weight.grad is None
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            return seen

        return list(map(wrap(step), [randn(9, 5)] * 3))

    assert run(sf.shard_module(mlp(), RULES), sf.shard) == run(mlp(), lambda step: step)


def test_a_weight_without_a_gradient_gets_no_state_and_loses_a_later_gradient(mesh, traces):
    model = sf.shard_module(mlp(), RULES)
    optimizer = optim.AdamW(model.parameters())

    @sf.shard
    def step(x):
        optimizer.zero_grad()
        model[0](x).sum().backward()
        optimizer.step()

    step(randn(9, 5))
    model(randn(9, 5)).sum().backward()
    step(randn(9, 5))
    assert list(map(id, optimizer.state)) == list(map(id, model[0].parameters()))
    assert model[2].weight.grad is None and len(traces) == 1


def test_neither_a_plan_nor_a_failed_trace_gives_an_optimiser_state(mesh):
    model = sf.shard_module(mlp(), RULES)
    optimizer = optim.AdamW(model.parameters())

    @sf.shard(fullgraph=True)
    def step(x, reads_loss):
        (loss := model(x).sum()).backward()
        optimizer.step()
        return loss.item() if reads_loss else loss

    step.plan(randn(9, 5), False)
    with pytest.raises(sf.ShardingError):
        step(randn(9, 5), True)
    assert not optimizer.state


def adam_step():
    model = sf.shard_module(mlp(), RULES)
    optimizer = optim.Adam(model.parameters())

    @sf.shard(fullgraph=True)
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step, optimizer


def test_a_plan_on_one_rank_does_not_change_the_program_of_its_first_step(mesh):
    def graph_run(plans_first):
        step, _ = adam_step()
        if plans_first:
            step.plan(randn(9, 5))
        with mock.patch.object(Entry, "run", autospec=True) as run:
            step(randn(9, 5))
        return [node.call.op for node in run.call_args.args[0].capture.graph.nodes]

    assert graph_run(plans_first=False) == graph_run(plans_first=True)


def test_state_that_is_cleared_again_and_again_causes_one_more_trace(mesh, traces):
    step, optimizer = adam_step()
    for _ in range(4):
        optimizer.state.clear()
        step(randn(9, 5))
    assert len(traces) == 2 and {state["step"].item() for state in optimizer.state.values()} == {1}


def test_an_old_gradient_that_is_read_by_its_other_name_is_guarded(mesh):
    model = sf.shard_module(mlp(), RULES)

    @sf.shard(fullgraph=True)
    def step(x):
        is_first = model[0].weight._grad is None
        model.zero_grad()
        model(x).sum().backward()
        return is_first

    assert [step(randn(9, 5)) for _ in range(2)] == [True, False]


def test_the_first_step_in_a_process_is_traced_once_too(mesh, traces):
    """torch's profiler evaluates an annotation in `zero_grad`, and only the first time does `typing` work it out."""
    step, _ = adam_step()
    for clear_cache in typing._cleanups:
        clear_cache()
    step(randn(9, 5))
    step(randn(9, 5))
    assert len(traces) == 1
