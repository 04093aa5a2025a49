"""With `compile=True`, what repeats is compiled once. Most tests run the graphs that Inductor would get as they are."""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
from harness import Ranks, assert_same, randn
from torch import nn

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.host import dispatcher


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.norm, self.up, self.down, self.scale = nn.RMSNorm(8), nn.Linear(8, 12), nn.Linear(12, 8), scale

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).sigmoid().sin().mul(self.scale)).tanh()


def train(scales, mesh=None, foreach=False, steps=2):
    torch.manual_seed(0)
    model = nn.Sequential(*map(Block, scales)).double()
    if mesh:
        sf.shard_module(model, {"*.weight": P("x")}, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)

    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    step = sf.shard(step, mesh=mesh, in_specs=P("x"), compile=True, fullgraph=True) if mesh else step
    return [step(randn(6, 8, seed=seed)) for seed in range(steps)], dict(model.state_dict())


def nodes_compiled(scales, devices, hardware=None, **options):
    """Of an op that each layer has once in the forward pass, one in the backward pass, and one for each weight."""
    counts = Counter()

    def uncompiled(graph, examples):
        counts.update(str(node.target).split(".")[1] for node in graph.graph.nodes if "." in str(node.target))
        return graph

    with mock.patch.object(dispatcher, "inductor", uncompiled):
        assert_same(train(scales, sf.make_mesh(devices, "x", hardware=hardware), **options), train(scales, **options))
    return counts["sigmoid"], counts["sigmoid_backward"], counts["sqrt"] + counts["_foreach_sqrt"]


@pytest.mark.parametrize("foreach", [False, True])
def test_the_compiler_sees_few_of_a_deep_models_layers(foreach):
    forward, backward, update = nodes_compiled([0.5] * 24, 1, foreach=foreach, steps=1)
    assert 0 < forward <= 8 and 0 < backward <= 8 and 0 < update <= 15


def test_layers_that_differ_only_in_a_constant_share_no_graph():
    nodes_compiled([0.5] * 4 + [0.25] + [0.5] * 4, 2, steps=1)


def with_transfers_across_cuts():
    """Each gather is a bucket of its own, which starts one layer ahead."""
    nodes_compiled([0.5] * 8, 2, steps=1, hardware=sf.Hardware.preset("cpu").replace(bucket_bytes=800))


@pytest.mark.slow
def test_transfers_may_span_two_stretches_on_ranks():
    with contextlib.closing(Ranks(2)) as ranks:
        ranks(with_transfers_across_cuts)


@pytest.mark.slow
def test_inductor_gives_the_plain_result_for_repeated_layers():
    assert_same(train([0.5] * 6, sf.make_mesh(2, "x"), steps=3), train([0.5] * 6, steps=3))
