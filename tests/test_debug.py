"""`debug.callback` belongs to the call that is running."""

import functools
import gc
import weakref

import pytest
import torch
from harness import randn
from torch import nn

import shardfn as sf
from shardfn import P


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = []

    def add(self, value, tag=None):
        self.items.append((tag, float(value)))


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        sf.debug.callback(ctx.log.add, grad.sum())
        return grad, None


def in_a_python_loop(log, x):
    for tag in "ab":
        sf.debug.callback(lambda value: log.add(value, tag), x.sum())  # noqa: B023


def through_a_new_dict(log, x):
    logs = {"train": log}
    sf.debug.callback(lambda value: logs["train"].add(value), x.sum())


WAYS = {
    "method": lambda log, x: sf.debug.callback(log.add, x.sum()),
    "built-in method": lambda log, x: sf.debug.callback(log.items.append, x.sum()),
    "closure": lambda log, x: sf.debug.callback(lambda value: log.add(value), x.sum()),
    "default": lambda log, x: sf.debug.callback(lambda value, *, to=log: to.add(value), x.sum()),
    "partial": lambda log, x: sf.debug.callback(functools.partial(Log.add, log, tag="p"), x.sum()),
    "argument": lambda log, x: sf.debug.callback(Log.add, log, x.sum()),
    "vmap": lambda log, x: torch.vmap(lambda row: (sf.debug.callback(log.add, row.sum()), row)[1])(x),
    "scan": lambda log, x: sf.scan(lambda _, row: (None, sf.debug.callback(log.add, row.sum())), None, x),
    "python loop": in_a_python_loop,
    "new dict": through_a_new_dict,
}


@pytest.mark.parametrize("name", [*WAYS, "backward"])
@pytest.mark.slow
def test_each_call_writes_to_its_own_object_and_keeps_none(name, mesh, traces):
    def fn(log, x):
        if name == "backward":
            return _InBackward.apply(x, log).square().sum()
        WAYS[name](log, x.detach())
        return x.sum()

    def items(run):
        logs = [Log(), Log()]
        losses = [run(log, torch.full((2, 3), at + 1.0, requires_grad=True)) for at, log in enumerate(logs)]
        for loss in losses:
            loss.backward()
        return [log.items for log in logs], weakref.ref(logs[0])

    planned = sf.shard(fn, in_specs=(None, P("x")), fullgraph=True)
    (found, first), expected = items(planned), items(fn)[0]
    assert found == expected and all(found) and len(traces) == 1
    gc.collect()
    assert first() is None


def test_a_function_that_is_passed_in_keeps_its_own_variables(mesh):
    def counter():
        total = 0.0

        def add(value):
            nonlocal total
            total += float(value)

        return add, lambda: total

    run, counters = sf.shard(lambda add, x: sf.debug.callback(add, x.sum()), fullgraph=True), [counter(), counter()]
    for at in (0, 1, 1):
        run(counters[at][0], torch.ones(3))
    assert [read() for _, read in counters] == [3, 6]


def test_a_callback_that_can_not_be_made_again_runs_op_by_op(mesh):
    class Adder:
        def __init__(self, log):
            self.log = log

        def __call__(self, value):
            self.log.add(value)

    run, logs = sf.shard(lambda log, x: sf.debug.callback(Adder(log), x.sum())), [Log(), Log()]
    with pytest.warns(sf.ShardingWarning, match="callback holds a Adder"):
        for log in logs:
            run(log, torch.ones(3))
    assert [log.items for log in logs] == [[(None, 3)]] * 2


def test_a_pipeline_calls_back_with_its_closure_as_it_is_now():
    holder = {}

    def loss(params, x):
        sf.debug.callback(holder["log"].add, x.sum())
        return ((x @ params[0]).tanh() @ params[1]).sum()

    pipe, logs = sf.pipeline(loss, axis="pp", microbatches=2, mesh=sf.make_mesh(2, "pp")), [Log(), Log()]
    for holder["log"] in logs:
        pipe([randn(3, 3), randn(3, 3)], torch.ones(4, 3).double())
    assert [log.items for log in logs] == [[(None, 12)]] * 2


def into_a_list(x):
    seen = []
    sf.debug.callback(lambda value: seen.append(float(value)), x.sum())
    return seen


def into_an_entry(x):
    seen = {"sum": 0.0}

    def add(value):
        seen["sum"] += float(value)

    sf.debug.callback(add, x.sum())
    return seen["sum"]


def into_a_variable(x):
    total = 0.0

    def add(value):
        nonlocal total
        total += float(value)

    sf.debug.callback(add, x.sum())
    return total


def into_an_object(x):
    sf.debug.callback((log := Log()).add, x.sum())
    return log.items


@pytest.mark.parametrize("fn", [into_a_list, into_an_entry, into_a_variable, into_an_object])
def test_the_function_sees_what_a_callback_does_to_its_own_objects(fn, mesh):
    run = sf.shard(fn)
    with pytest.warns(sf.ShardingWarning, match="its callback"):
        assert [run(torch.ones(3)), run(torch.full((3,), 2.0))] == [fn(torch.ones(3)), fn(torch.full((3,), 2.0))]


def test_callbacks_keep_their_order_and_take_jaxs_keyword_for_it(mesh):
    seen = []

    def logged(x):
        sf.debug.callback(seen.append, x.square().sum(), ordered=True)  # it waits for a collective
        sf.debug.callback(seen.append, torch.ones(()), ordered=True)
        return x

    sf.shard(logged, in_specs=P("x"), fullgraph=True)(torch.ones(4))
    assert seen == [4, 1]
