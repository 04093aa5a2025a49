"""The effects in `plan.seconds`. The clocks that they are held to are the published ones of docs/clusters.md."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from planning import SMALL, meta, plan_llama

import shardfn as sf
from shardfn import P

H100 = sf.Hardware.preset("H100")
LINKS_ALONE = H100.replace(memory_bandwidth=1e30, launch=0.0)


def half(*shape):
    return meta(*shape, dtype=torch.bfloat16)


def alone(f, *args, hardware=H100, **options):
    return sf.shard(f, mesh=sf.AbstractMesh(1, "x", hardware=hardware), **options).plan(*args).seconds


def moved(shape, source, target, rows=1 << 15, **options):
    """The seconds in which `rows` of 32 KiB go from one spec to another."""
    mesh = sf.AbstractMesh(shape, ("a", "b")[: len(shape)], **options)
    return sf.shard(lambda x: x, mesh=mesh, in_specs=source, out_specs=target).plan(half(rows, 1 << 14)).seconds


@pytest.mark.parametrize(("card", "length", "rate"), [("A100", 1024, 133), ("A100", 16384, 189), ("H100", 4096, 294)])
def test_causal_attention_has_the_rates_of_flash_attention_2(card, length, rate):
    def forward_and_backward(q, k, v):
        out, pull = torch.func.vjp(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), q, k, v)
        return pull(out)

    seconds = alone(forward_and_backward, *[half(16384 // length, 16, length, 128) for _ in range(3)], hardware=card)
    assert 7 * 16384 * length * 2048 / seconds == pytest.approx(rate * 1e12, rel=0.1)


def test_a_thin_matmul_takes_the_time_of_its_bytes():
    assert alone(torch.mm, half(8, 1 << 15), half(1 << 15, 1 << 15)) == pytest.approx(2**31 / 3.35e12 / 0.8, rel=0.02)


@pytest.mark.parametrize(("card", "rate"), [("V100", 15.7e12), ("T4", 8.1e12), ("A10", 125e12)])
def test_bfloat16_has_the_rate_of_float32_on_cards_that_lack_it(card, rate):
    def reached(dtype):
        return 2 * 8192**3 / alone(torch.mm, *[meta(8192, 8192, dtype=dtype)] * 2, hardware=card) / 0.7

    assert reached(torch.bfloat16) == pytest.approx(rate, rel=0.01)
    assert reached(torch.float16) == pytest.approx(sf.Hardware.preset(card).float16_flops, rel=0.01)


def test_a_larger_mesh_waits_for_a_slower_device():
    def seconds(devices):
        multiply = sf.shard(torch.bmm, mesh=sf.AbstractMesh(devices, "x"), in_specs=P("x"), out_specs=P("x"))
        return multiply.plan(*[half(devices, 8192, 8192)] * 2).seconds

    assert seconds(1) < seconds(8) < seconds(512) < 1.1 * seconds(1)


def test_a_gather_over_whole_nodes_uses_all_their_network_cards():
    flat, square = moved((16,), P("a"), P()), moved((2, 8), P(("a", "b")), P())
    assert flat == square < moved((16, 8), P("a"), P()) / 5


def test_direct_messages_and_a_link_of_ones_own_have_one_card():
    seconds, on_one_card = partial(moved, (16,), P("a"), hardware=LINKS_ALONE.replace(link_ramp=0.0)), 2**30 / 40e9
    assert seconds(P(None, "a")) == pytest.approx(on_one_card / 16 / 2, rel=0.04)  # half stays in the node
    assert seconds(P(), rows=(1 << 15) - 1) == pytest.approx(on_one_card / 2, rel=0.01)  # uneven blocks take no ring
    assert seconds(P(), links={"a": 25e9}) == pytest.approx(2 * on_one_card * 15 / 16, rel=0.01)


@pytest.mark.parametrize(("devices", "link"), [(16, H100.between_nodes), (2, H100.within_node)])
def test_a_link_of_ones_own_is_priced_alike_when_it_equals_the_hardwares(devices, link):
    seconds, (bandwidth, latency) = partial(moved, (devices,), P("a"), P()), link
    assert seconds(links={"a": link}) == pytest.approx(seconds(links={"a": (bandwidth + 1, latency)}))
    assert seconds(links={"a": link}) != seconds() == seconds(links={"a": {"latency": latency}})


@pytest.mark.parametrize(("rows", "microseconds"), [(32, 17), (128, 33), (512, 69), (8192, 729)])
def test_small_messages_reach_less_of_the_bandwidth_as_in_nccl_tests(rows, microseconds):
    assert moved((8,), P("a"), P(), rows, hardware=LINKS_ALONE) == pytest.approx(microseconds * 1e-6, rel=0.2)


def test_a_pair_reaches_less_of_its_link_than_a_whole_node_as_in_nccl_tests():
    assert moved((2,), P("a"), P(), 16384, hardware=LINKS_ALONE) == pytest.approx(1039e-6, rel=0.05)


def test_a_small_gather_passes_through_every_device_of_a_long_ring():
    assert moved((512,), P("a"), P(), rows=512) > 511 * H100.within_node[1] > 2 * moved((64,), P("a"), P(), rows=512)


def test_compiling_fuses_the_ops_between_two_matmuls():
    x, w = half(1 << 17, 1024), half(1024, 1024)
    one_pass, matmul = alone(torch.sin, x), alone(torch.mm, x, w)

    def f(x, w):
        y = (x @ w).sin()
        return (y.cos() * y).t().exp().t() @ w

    assert alone(f, x, w) == pytest.approx(2 * matmul + 4.5 * one_pass, rel=0.02)
    assert alone(f, x, w, compile=True) == pytest.approx(2 * matmul + one_pass, rel=0.02)
    both = alone(lambda x: (y := x.sin(), y.cos()), x, compile=True)
    assert both == pytest.approx(1.5 * one_pass, rel=0.03)


@pytest.mark.parametrize("compile", [False, True])
def test_a_softmax_reads_its_rows_twice(compile):
    x = half(1 << 14, 1 << 16)
    assert alone(lambda x: x.softmax(1), x, compile=compile) == pytest.approx(1.5 * alone(torch.sin, x), rel=0.02)


def test_compiling_shortens_a_pipeline():
    def loss(weights, x):
        for w in weights:
            x = (x @ w).sin().cos().exp()
        return x.sum()

    def seconds(compile):
        step = sf.pipeline(loss, axis="pp", microbatches=2, mesh=sf.AbstractMesh(2, "pp"), compile=compile)
        return step.plan([half(512, 512), half(512, 512)], half(1 << 18, 512)).seconds

    assert seconds(True) < 0.7 * seconds(False)


def test_data_parallel_cpus_do_not_trade_bytes_for_meetings():
    def meetings(hardware):
        plan = plan_llama(SMALL, {"dp": 2}, (2, 128), hardware=hardware)
        return sum(collective.kind == "reduce_scatter" for collective in plan.collectives)

    assert meetings("cpu") == 0 < meetings(sf.Hardware.preset("cpu").replace(drift=0.0))
