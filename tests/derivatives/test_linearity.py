"""A function is transposed only if it is known to be linear, wherever its ops are."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn, sharded
from torch.func import grad, jvp, vjp, vmap

import shardfn as sf
from shardfn import P

W, Y = randn(4, 4), randn(4, seed=1)


def in_a_view(fn, x):
    whole = x.new_zeros(5)
    whole[1:] = fn(x)
    return whole[:4]


def in_a_custom_jvp(fn, x):
    (f := sf.custom_jvp(fn)).defjvps(lambda t, *_: 7 * t)
    return f(x)


def from_the_second_trip(fn, x):
    return sf.fori_loop(0, 3, lambda _, pair: (fn(pair[1]), x), (0 * Y, 0 * Y))[0]


def masked(fn, x):
    return vmap(lambda flag: sf.cond(flag, lambda: fn(x), lambda: -x))(Y > 0).sum(0)


PLACES = {
    "remat": lambda fn, x: sf.remat(fn)(x),
    "shard": lambda fn, x: sf.shard(fn, in_specs=P("x"))(x),
    "shard_map": lambda fn, x: sf.shard_map(fn, in_specs=P("x"), out_specs=P("x"))(x),
    "scan": lambda fn, x: sf.scan(lambda h, row: (fn(h) + row.sum() * x, h), x, W)[1].sum(0),
    "second trip": from_the_second_trip,
    "cond": lambda fn, x: sf.cond(Y[0] > 0, fn, lambda x: -fn(x), x),
    "cond in a loop": lambda fn, x: sf.fori_loop(0, 2, lambda i, x: sf.cond(i > 0, fn, torch.neg, x), x),
    "masked": masked,
    "associative_scan": lambda fn, x: sf.associative_scan(torch.add, fn(x)),
    "view": in_a_view,
    "custom_jvp": in_a_custom_jvp,
}


def transpose_of(fn, driver, mesh):
    with mesh:
        return sharded(lambda y: sf.linear_transpose(fn, y)(y)[0], driver, mesh, P("x"))(Y)


def by_its_matrix(fn, mesh):
    with mesh:
        return torch.stack([sf.device_get(fn(unit)) for unit in torch.eye(4, dtype=Y.dtype)]) @ Y


@pytest.mark.parametrize("name", PLACES)
def test_ops_are_seen_in_every_place(name, driver, mesh):
    def linear(x):
        return PLACES[name](lambda x: 3 * x.flip(0), x)

    assert_same(transpose_of(linear, driver, mesh), by_its_matrix(linear, mesh))
    with pytest.raises(sf.ShardingError, match="passes it through sin"):
        transpose_of(lambda x: PLACES[name](torch.sin, x), driver, mesh)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda *args: None)
    backward = staticmethod(lambda ctx, cotangent: -cotangent)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x * x.detach(), "mul|detach"),
        (lambda x: x + x.detach(), "detach"),
        (lambda x: x.detach(), "detach"),
        (lambda x: x + torch.no_grad()(torch.neg)(x), "no_grad"),
        (lambda x: sf.fori_loop(0, 2, lambda _, x: x + x.detach(), x), "detach"),
        (lambda x: in_a_view(torch.detach, x) + x, "detach"),
        (lambda x: x.clone().detach().add_(x), "detach"),
        (lambda x: x + sf.pure_callback(lambda x: x, Y, x.detach()), "pure_callback"),
        (Reversal.apply, "Reversal"),
        (lambda x: (x.register_hook(torch.neg), x)[1], "hook"),
        (lambda x: x + torch.tensor(list(x)), "list's values"),
        (lambda x: x.add(Y, alpha=x[0].detach()), "Python|_local_scalar_dense"),
        (lambda x: x.int() * Y, "not known to be linear"),
        (lambda x: x.div(2, rounding_mode="floor"), "div"),
        (lambda x: x.scatter_reduce(0, torch.arange(4), x, "amax"), "scatter_reduce"),
        (lambda x: x + 1, "zeros for zeros"),
        (lambda x: F.pad(x[1:], (0, 1), value=2), "zeros for zeros"),
    ],
)
def test_a_function_whose_pullback_is_not_its_transpose_is_refused(fn, message, driver, mesh):
    with pytest.raises(RuntimeError if "zeros" in message and driver == "shard" else sf.ShardingError, match=message):
        transpose_of(fn, driver, mesh)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * W[0].sin().detach() + torch.zeros_like(x.detach()),
        lambda x: (0 * Y).index_add(0, torch.tensor([0, 0, 2, 3]), x),
        lambda x: jvp(lambda w: F.layer_norm(F.gelu(w), (4,)).softmax(0), (W[0].clone(),), (x,))[1],
        lambda x: vjp(sf.shard(lambda w: sf.remat(torch.tanh)(w @ W)), W[0])[1](x)[0],
        lambda x: sf.linear_transpose(lambda z: (z @ W).cumsum(0), x)(x)[0],
    ],
)
def test_constants_may_be_computed_in_any_way(fn, driver, mesh):
    assert_same(transpose_of(fn, driver, mesh), by_its_matrix(fn, mesh))


def by_backward(fn):
    def slope(x):
        return torch.autograd.grad(fn(x := x.detach().requires_grad_()), x)[0]

    return slope


@pytest.mark.parametrize("transform", [grad, by_backward])
@pytest.mark.parametrize(
    "rule", [lambda t: t.clamp(-1, 1), lambda t: sf.remat(torch.square)(t), lambda t: t + t.detach(), Reversal.apply]
)
def test_a_forward_rule_that_is_not_linear_refuses_reverse_mode(rule, transform, driver, mesh):
    (f := sf.custom_jvp(lambda x: x)).defjvps(lambda t, *_: rule(t))
    with pytest.raises(sf.ShardingError, match="custom_jvp to be linear"):
        sharded(transform(lambda x: f(x).sum()), driver, mesh, P("x"))(Y)


@pytest.mark.parametrize("to_python", [float, lambda t: t.item(), lambda t: t.tolist()])
@pytest.mark.parametrize("place", [lambda x, mesh: x, lambda x, mesh: sf.device_put(x, sf.NamedSharding(mesh, P("x")))])
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_a_forward_rule_may_not_take_its_tangent_to_python(to_python, place, mesh):
    (f := sf.custom_jvp(lambda x: x)).defjvps(lambda t, *_: t * to_python(t[0]))
    with pytest.raises(sf.ShardingError, match="to Python"):
        by_backward(lambda x: f(x).sum())(place(Y, mesh))


def test_the_rule_of_a_linear_function_may_call_it_on_the_tangent(driver, mesh):
    (f := sf.custom_jvp(lambda x: x @ W)).defjvp(lambda xs, ts: (f(*xs), f(*ts)))
    assert_same(sharded(grad(lambda x: f(x).sum()), driver, mesh, P("x"))(Y), W.sum(1))
