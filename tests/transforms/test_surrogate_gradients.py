"""Gradients that pass where no op of the forward pass shows them: through users' Functions, and through TorchScript."""

import pytest
import torch
from harness import assert_same, randn, values_and_gradients
from torch.func import grad, jvp

import shardfn as sf
from shardfn import P


class Spike(torch.autograd.Function):
    """A step, with the slope of a smooth one."""

    @staticmethod
    def forward(x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, seed):
        return seed / (1 + ctx.saved_tensors[0].abs()) ** 2

    jvp = backward


class StraightThrough(torch.autograd.Function):
    """The value of `rounded`, whose gradient goes to `exact`."""

    @staticmethod
    def forward(ctx, exact, rounded):
        return rounded.clone()

    @staticmethod
    def backward(ctx, seed):
        return seed, None


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x.clone()

    @staticmethod
    def backward(ctx, seed):
        return seed * ctx.saved_tensors[0], None


def neuron(voltage, current):
    voltage = 0.9 * voltage + current
    spike = Spike.apply(voltage - 0.5)
    return voltage * (1 - spike), spike


def spikes_by_scan(currents):
    return sf.scan(neuron, torch.zeros_like(currents[0]), currents)[1]


def spikes_in_python(currents):
    voltage, spikes = 0, []
    for current in currents:
        voltage, spike = neuron(voltage, current)
        spikes.append(spike)
    return torch.stack(spikes)


DERIVATIVES = {
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "jvp without grad": lambda f: torch.no_grad()(lambda x: jvp(f, (x,), (x.cos(),))),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_spiking_network_has_its_surrogate_derivative(name, mesh):
    run = sf.shard(DERIVATIVES[name](spikes_by_scan), in_specs=P(None, "x"), fullgraph=True)
    assert_same(run(randn(5, 4)), DERIVATIVES[name](spikes_in_python)(randn(5, 4)))


WRAPPERS = {
    "shard": lambda f: sf.shard(f, fullgraph=True),
    "remat": sf.remat,
    "scan": lambda f: lambda x: sf.scan(lambda _, x: (None, f(x)), None, x[None])[1][0],
    "cond": lambda f: lambda x: sf.cond(x.isfinite().all(), f, torch.neg, x),
}

BODIES = {
    "straight through": lambda closed: lambda x: x * StraightThrough.apply(closed, x.detach().round()),
    "a scale": lambda closed: lambda x: ScaleGradient.apply(x, closed.detach()) + closed,
    "handed back": lambda closed: lambda x: closed,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("body", BODIES)
def test_a_closure_that_no_op_reads_gets_its_gradient(body, wrapper, driver, mesh):
    def program(wrap):
        return lambda x, w: wrap(BODIES[body](2 * w))(x) * x

    run, args = program(WRAPPERS[wrapper]), (randn(4, 3), randn(4, 3, seed=1))
    run = sf.shard(run, in_specs=P("x"), fullgraph=True) if driver == "shard" else run
    assert_same(values_and_gradients(run, args), values_and_gradients(program(lambda f: f), args))


def test_a_weight_that_no_op_reads_gets_its_gradient(mesh):
    weight, x = torch.nn.Parameter(randn(4, 3)), randn(4, 3, seed=1)
    rounded = weight.detach().round()
    sf.shard(lambda x: (x * StraightThrough.apply(weight, rounded)).sum(), fullgraph=True)(x).backward()
    assert_same(weight.grad, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_remat_follows_a_weight_into_torchscript():
    times = torch.jit.trace(lambda a, b: a * b, (randn(3), randn(3)))
    weight, x = randn(3).requires_grad_(), randn(3, seed=1).requires_grad_()
    sf.remat(lambda x: times(x, weight))(x).sum().backward()
    assert_same((weight.grad, x.grad), (x.detach(), weight.detach()))
