"""`custom_gradient` and `closure_convert`, against plain torch."""

import functools

import pytest
import torch
from harness import assert_same, randn, sharded
from torch.func import grad, jvp, vmap

import shardfn as sf
from shardfn import P

W, X = randn(5), randn(4, 5, seed=1)


def test_a_custom_gradient_closes_over_its_residuals(driver, mesh):
    @sf.custom_gradient
    def product(w, x):
        return w * x, lambda g: (2 * (g * x).sum(0), g * w)

    halved = sf.custom_gradient(lambda x: (x, lambda g: g / 2))
    slopes = sharded(grad(lambda w, x: halved(product(w, x)).sum(), (0, 1)), driver, mesh, P("y"), P("x"))
    assert_same(slopes(W, X), (X.sum(0), W.expand(4, 5) / 2))
    assert_same(product(W, X), W * X)


@functools.partial(sf.custom_vjp, nondiff_argnums=(0,))
def doubled_slopes(fn, *args):
    return fn(*args)


doubled_slopes.defvjp(lambda fn, *args: (fn(*args), args), lambda fn, args, g: torch.func.vjp(fn, *args)[1](2 * g))


def converted_loss(w, x):
    order, scale = w.argsort(), w.exp()
    fn, consts = sf.closure_convert(lambda x: (x[..., order] * scale).sin(), x)
    assert len(consts) == 1
    return doubled_slopes(fn, x, *consts).sum()


def plain_loss(w, x):
    return 2 * (x[..., w.argsort()] * w.exp()).sin().sum()


@pytest.mark.parametrize("transform", [lambda fn: grad(fn, (0, 1)), lambda fn: vmap(grad(fn), (None, 0))])
@pytest.mark.slow
def test_a_custom_vjp_reaches_what_a_converted_function_closed_over(transform, driver, mesh):
    assert_same(sharded(transform(converted_loss), driver, mesh, P(), P("x"))(W, X), transform(plain_loss)(W, X))


def test_a_converted_function_takes_other_consts_and_refuses_other_arguments():
    fn, (_,) = sf.closure_convert(lambda x, power: (x * W) ** power, X, 2)
    assert_same(fn(X.cos(), 2, W.sin()), (X.cos() * W.sin()) ** 2)
    for args in (X, 3, W), (X[0], 2, W), (X, 2):
        with pytest.raises(sf.ShardingError, match="like the examples"):
            fn(*args)


@pytest.mark.slow
def test_a_converted_function_has_the_grad_mode_of_its_caller(mesh):
    with torch.no_grad():
        fn, consts = sf.closure_convert(lambda x: (x * W).sum(), X)
    assert_same(grad(fn)(X, *consts), W.expand(4, 5))
    assert_same(jvp(sf.shard(converted_loss), (W, X), (W, X))[1], jvp(plain_loss, (W, X), (W, X))[1])


@sf.custom_gradient
def sine_by_a_global(x):
    return (x * W).sin(), lambda g: g * W * (x * W).cos()


@pytest.mark.parametrize(
    "sine", [sine_by_a_global, lambda x: doubled_slopes(lambda x, w: (x * w).sin() / 2, x, W)], ids=["global", "vjp"]
)
def test_a_rule_serves_two_transforms_around_remat(sine):
    ours, plain = grad(sf.remat(lambda x: sine(x).sum())), lambda x: W * (x * W).cos()
    assert_same(vmap(ours)(X), plain(X))
    if sine is sine_by_a_global:
        assert_same(jvp(ours, (X,), (X,)), jvp(plain, (X,), (X,)))


def test_a_rule_in_a_loop_serves_three_transforms(mesh):
    sine = sf.custom_vjp(torch.sin)
    sine.defvjp(lambda x: (x.sin(), x), lambda x, g: (g * x.cos(),))

    def curvatures(loss):
        return vmap(grad(lambda x: grad(loss)(x).sin().sum()))

    def looped(x):
        return sf.fori_loop(0, 2, lambda _, carry: sine(carry) * x, x).sum()

    expected = curvatures(lambda x: ((x.sin() * x).sin() * x).sum())(X)
    assert_same(sf.shard(curvatures(looped), fullgraph=True)(X), expected)
