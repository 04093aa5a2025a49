import ctypes
import gc
import weakref

import pytest
import torch
from harness import assert_same, randn, values_and_gradients
from torch.autograd import forward_ad
from torch.func import grad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import shardfn as sf
from shardfn import P


def block(x, w):
    for _ in range(8):
        x = (x * w).sin()
    return x


def deep(block):
    def loss(w, x):
        for _ in range(8):
            x = block(x, w)
        return x.sum()

    return loss


class PeakTensors(TorchDispatchMode):
    """The most storages of `size` bytes that are alive at once."""

    def __init__(self, size):
        super().__init__()
        self.size, self.alive, self.peak = size, weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage().nbytes() == self.size:
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, len(self.alive))
        return result


@pytest.mark.parametrize("differentiate", [grad, lambda f: lambda w, x: f(w.requires_grad_(), x).backward()])
def test_remat_keeps_one_blocks_activations_at_a_time(differentiate):
    def peak(block):
        gc.disable()
        try:
            with PeakTensors(x.nbytes) as mode:
                differentiate(deep(block))(randn(5), x)
        finally:
            gc.enable()
        return mode.peak

    x = randn(64, 5)
    assert peak(sf.remat(block)) < peak(block) / 3


@pytest.mark.parametrize("differentiate", [grad, lambda f: f], ids=["grad-inside", "backward-outside"])
def test_remat_lowers_the_peak_of_a_plan(mesh, differentiate):
    def peak(block):
        fn = sf.shard(differentiate(deep(block)), in_specs=(P(), P("y")))
        return fn.plan(randn(64).requires_grad_(differentiate is not grad), randn(600, 64)).peak_bytes

    assert peak(sf.remat(block)) < peak(block) / 3


def test_hooks_see_only_the_inputs_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        sf.remat(block)(randn(4, 5), randn(5).requires_grad_())
    assert saved == [(4, 5), (5,)]


def test_state_is_updated_once_and_recomputed_from_its_old_value():
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(5, 5)))
        model.append(torch.nn.BatchNorm1d(5)).double()
        wrap(model)(wrap(model)(randn(4, 5))).sin().sum().backward()
        return list(model.buffers()), [p.grad for p in model.parameters()]

    assert_same(run(sf.remat), run(lambda fn: fn))


def test_a_loop_variable_is_the_one_of_the_first_run():
    def loss(wrap, ws):
        x = randn(5)
        for i in range(3):
            x = wrap(lambda x: (x * ws[i] + i).sin())(x)  # noqa: B023
        return x.sum()

    assert_same(grad(loss, 1)(sf.remat, randn(3, 5)), grad(loss, 1)(lambda fn: fn, randn(3, 5)))


def test_a_parameter_that_is_in_reach_but_unused_gets_no_gradient():
    layers = torch.nn.ModuleList([torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)])
    sf.remat(lambda x: layers[0](x))(torch.ones(5)).sum().backward()
    assert [layer.weight.grad is None for layer in layers] == [False, True]


def test_a_tensor_stored_on_the_side_keeps_its_gradient():
    x, penalties = randn(5).requires_grad_(), []
    y = sf.remat(lambda x: penalties.append(x.square().sum()) or x.sin())(x)
    (y.sum() + penalties[0]).backward()
    assert_same(x.grad, x.cos() + 2 * x)


def test_the_function_may_take_gradients_of_its_own():
    inner = grad(lambda x: x.sin().prod())
    assert_same(values_and_gradients(sf.remat(inner), [randn(5)]), values_and_gradients(inner, [randn(5)]))


@pytest.mark.parametrize("differentiate", ["grad", "backward", "dual"])
def test_plain_dropout_keeps_its_mask_though_torch_draws_it_another_way_under_a_transform(differentiate):
    def derivative(fn, x):
        torch.manual_seed(0)
        if differentiate == "dual":
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x))).tangent
        return grad(fn)(x) if differentiate == "grad" else values_and_gradients(fn, [x])[1]

    fn = lambda x: torch.nn.functional.dropout(x.T).sin().sum()  # noqa: E731
    assert_same(derivative(sf.remat(fn), randn(6, 7)), derivative(fn, randn(6, 7)))


def test_the_recomputation_runs_under_the_same_autocast():
    cast, args = torch.autocast("cpu", torch.bfloat16), (randn(4, 4).float(),)
    fn = lambda x: (x @ x).sin() @ x  # noqa: E731
    assert_same(values_and_gradients(cast(sf.remat(fn)), args), values_and_gradients(cast(fn), args), atol=0.05, rtol=0)


def test_what_cannot_be_recomputed_warns_and_is_still_right():
    w = randn(5).requires_grad_()
    address = id(w)
    with pytest.warns(sf.ShardingWarning, match="can't be found"):
        sf.remat(lambda x: (x * ctypes.cast(address, ctypes.py_object).value).sin())(randn(5)).sum().backward()
    with pytest.warns(sf.ShardingWarning, match="writes to one of its inputs"):
        sf.remat(lambda x: x.mul_(2).sin())(w * 1).sum().backward()
    assert_same(w.grad, w * (w * w).cos() + 2 * (2 * w).cos())


def test_policies_tell_a_weights_matmul_from_a_batch_of_them():
    def block(w, x):
        hidden = torch.einsum("bij,jk->bik", x, w).sin()
        return (hidden @ hidden.mT).sin().sum()

    def flops(name):
        slope = torch.func.grad(sf.remat(block, policy=getattr(sf.checkpoint_policies, name)))
        with FlopCounterMode(display=False) as counter:
            found = slope(*args)
        assert_same(found, torch.func.grad(block)(*args))
        return counter.get_total_flops()

    args = randn(5, 7), randn(2, 3, 5)
    by_weight, batched, least = 2 * 2 * 3 * 5 * 7, 2 * 2 * 3 * 7 * 3, flops("everything_saveable")
    assert flops("dots_with_no_batch_dims_saveable") == least + batched
    assert flops("nothing_saveable") == least + batched + by_weight


def test_a_second_derivative_with_a_small_plain_tensor_in_the_closure():
    x, scale = randn(3), randn(3, seed=1)

    def curvature(fn):
        return grad(lambda x: grad(fn)(x).square().sum())(x)

    def loss(x):
        return (x * scale).sin().sum()

    assert_same(curvature(sf.remat(loss, prevent_cse=False, static_argnums=())), curvature(loss))
