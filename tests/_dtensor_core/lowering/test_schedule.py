import contextlib
from unittest import mock

import llama
import pytest
import torch
import torch.nn.functional as F
from harness import Ranks, assert_same, randn, values_and_gradients
from planning import SMALL, meta, plan_llama

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.host import dispatcher
from shardfn._dtensor_core.lowering.steps import Compute, Start, Wait


def starts(plan, kind):
    return [step for step in plan.graph.steps if isinstance(step, Start) and step.bucket[0].move.kind == kind]


def ops(plan):
    return [str(step.strategy.call.op) for step in plan.graph.steps if isinstance(step, Compute)]


def test_small_gradients_travel_in_few_buckets_that_overlap_the_backward_pass():
    plan = plan_llama(SMALL, {"fsdp": 8}, (16, 128))
    steps, buckets = plan.graph.steps, starts(plan, "reduce_scatter")
    assert 1 < len(buckets) <= 4 < sum(len(start.bucket) for start in buckets)
    wait = next(step for step in steps if isinstance(step, Wait) and step.start is buckets[0])
    assert any(step.flops for step in steps[steps.index(buckets[0]) : steps.index(wait)])


def test_a_weight_is_updated_as_soon_as_its_gradient_has_arrived():
    steps = plan_llama(llama.Config(4, 512, 8, 8, 2048, 512), {"fsdp": 8}, (64, 512)).graph.steps
    updates = [at for at, step in enumerate(steps) if isinstance(step, Compute) and "sub" in str(step.strategy.call.op)]
    last_matmul = max(at for at, step in enumerate(steps) if step.flops)
    assert sum(at < last_matmul for at in updates) > len(updates) / 2


def test_gathers_are_prefetched_one_bucket_ahead():
    steps = plan_llama(llama.Config(8, 512, 8, 8, 2048, 512), {"fsdp": 8}, (64, 512)).graph.steps
    flying, hidden = set(), set()
    for step in steps:
        if isinstance(step, Start) and step.bucket[0].move.kind == "all_gather" and step.origin.phase == "forward":
            flying.add(step)
        elif isinstance(step, Wait):
            flying.discard(step.start)
        hidden |= flying if step.flops else set()
        assert len(flying) <= 2
    assert len(hidden) >= 16


def test_dead_and_repeated_work_is_removed(mesh):
    def fn(x):
        x.cos()
        return x.sin() + x.sin()

    assert [op for op in ops(sf.shard(fn).plan(meta(4))) if "aten" in op] == ["aten.sin.default", "aten.add.Tensor"]


def test_casts_move_to_the_cheap_side_of_a_gather(mesh):
    narrowing = sf.shard(lambda w: w.bfloat16(), in_specs=P("x"), out_specs=P()).plan(meta(64, 64))
    widening = sf.shard(lambda w: w.float(), in_specs=P("x"), out_specs=P()).plan(meta(64, 64, dtype=torch.bfloat16))
    assert narrowing.bytes_sent == widening.bytes_sent == 64 * 64


def sequence_parallel_mlp(x, up, down):
    return F.linear(F.linear(x, up).tanh(), down)


MLP_SPECS = P("x", "y"), P("y"), P(None, "y")


def test_a_collective_beside_a_matmul_becomes_a_ring_only_where_that_pays():
    mesh = sf.AbstractMesh((2, 3), ("x", "y"), links={"y": 5e9})
    fn = sf.shard(sequence_parallel_mlp, mesh=mesh, in_specs=MLP_SPECS, out_specs=P("x", "y"))
    small, large = (fn.plan(meta(4, 6 * n, 64 * n), meta(384 * n, 64 * n), meta(64 * n, 384 * n)) for n in (2, 128))
    assert [c.kind for c in small.collectives] == ["all_gather", "reduce_scatter"]
    assert [c.kind for c in large.collectives] == ["permute"] * 4
    assert (large.bytes_sent, large.flops) == (small.bytes_sent * 64**2, small.flops * 64**3)
    for start in starts(large, "permute"):
        during = large.graph.steps[large.graph.steps.index(start) :]
        assert any(step.flops for step in during[: [getattr(step, "start", None) for step in during].index(start)])


def test_rings_give_the_right_values_and_gradients(anywhere):
    def run():
        hardware = sf.Hardware.preset("cpu").replace(overlap=1.0)
        mesh = sf.make_mesh((2, 3), ("x", "y"), links={"y": (2e7, 0)}, hardware=hardware)
        args = randn(4, 48, 256), randn(3072, 256, seed=1) / 16, randn(256, 3072, seed=2)
        fn = sf.shard(sequence_parallel_mlp, mesh=mesh, in_specs=MLP_SPECS, out_specs=P("x", "y"))
        with sf.count_collectives() as log:
            assert_same(values_and_gradients(fn, args), values_and_gradients(sequence_parallel_mlp, args))
        assert sum(c.kind == "permute" for c in log) >= 6

    anywhere(run)


def compiled_step_matches():
    def step(w, x):
        return w - torch.func.grad(lambda w: (x @ w).tanh().square().mean())(w)

    mesh, expected = sf.make_mesh(2, "x"), randn(7, 9)
    fn = sf.shard(step, mesh=mesh, in_specs=P("x"), out_specs=P("x"), compile=True)
    actual = sf.device_put(expected, sf.NamedSharding(mesh, P("x")))
    with mock.patch.object(dispatcher, "inductor", wraps=dispatcher.inductor) as inductor:
        for _ in range(3):
            actual, expected = fn(actual, randn(63, 7)), step(expected, randn(63, 7))
    assert_same(actual, expected)
    assert inductor.call_count == 1


@pytest.mark.slow
def test_compile_makes_one_graph_with_the_right_values_on_ranks():
    with contextlib.closing(Ranks(2)) as ranks:
        ranks(compiled_step_matches)


def test_compiled_code_is_cached_apart_for_each_kind_of_cpu_and_each_shape_that_arrives(mesh, monkeypatch):
    tags = []

    def noting_the_tag(graph, examples):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    monkeypatch.setattr(dispatcher, "inductor", noting_the_tag)
    for capability, rows in (("AVX2", 7), ("AVX2", 7), ("AVX512", 7), ("AVX2", 8)):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", capability.upper)
        assert_same(sf.shard(torch.neg, in_specs=P("x"), out_specs=P(), compile=True)(randn(rows)), -randn(rows))
    assert tags[0] == tags[1] and len(set(tags)) == 3


@pytest.mark.slow
def test_compile_covers_the_backward_pass(mesh):
    def fn(x, w):
        return (x @ w).softmax(-1)

    compiled = sf.shard(fn, in_specs=(P("x", "y"), P("y")), compile=True)
    assert_same(
        values_and_gradients(compiled, [randn(5, 7), randn(7, 4)]), values_and_gradients(fn, [randn(5, 7), randn(7, 4)])
    )


@pytest.mark.parametrize("inside", ["shard", "eager"])
def test_torch_compile_around_sharded_code_gives_the_right_values(mesh, inside):
    def fn(x, w):
        return (x @ w).tanh().sum(0) + 1

    def placed(x, w):
        return fn(sf.device_put(x * 2, sf.NamedSharding(mesh, P("x", "y"))), w)

    run = (lambda x, w: sf.shard(fn, in_specs=(P("x", "y"), P()))(x * 2, w)) if inside == "shard" else placed
    args = randn(5, 7), randn(7, 4)
    assert_same(
        values_and_gradients(torch.compile(run, backend="aot_eager"), args),
        values_and_gradients(lambda x, w: fn(x * 2, w), args),
    )
    assert_same(torch.compile(fn, backend="aot_eager")(sf.device_put(args[0], P("x", "y")), args[1]), fn(*args))


def test_replicated_work_is_done_once_in_one_process(mesh):
    fn = sf.shard(lambda x, w: x @ (w @ w), in_specs=(P("x"), P()), out_specs=P("x"))
    fn(randn(4, 3), randn(3, 3))
    with torch.profiler.profile() as profile:
        fn(randn(4, 3), randn(3, 3))
    assert sum(event.name == "aten::mm" for event in profile.events()) == 1 + mesh.shape["x"]
