"""Derivatives of roots whose linear systems are solved by iteration, against a direct solver."""

import pytest
import torch
from harness import assert_same, randn, sharded
from torch.func import grad, jacfwd, jacrev, vjp, vmap

import shardfn as sf
from shardfn import P


def conjugate_gradients(g, y, total=torch.sum):
    """It stops after one step if `y` is an eigenvector, and then is no inverse of `g` in any other direction."""

    def step(state):
        x, residual, direction = state
        image, size = g(direction), total(residual.square())
        length = size / total(direction * image)
        residual = residual - length * image
        return x + length * direction, residual, residual + total(residual.square()) / size * direction

    return sf.while_loop(lambda state: total(state[1].square()) > 1e-20, step, (torch.zeros_like(y), y, y))[0]


def ring(x):
    return 2.5 * x - x.roll(1, 0) - x.roll(-1, 0)


def solved(operator, b):
    matrix = torch.func.jacrev(operator)(b).reshape(b.numel(), -1)
    return torch.linalg.solve(matrix, b.flatten()).view_as(b)


def by_root(operator, b, total=torch.sum):
    def solve(g, y):
        return conjugate_gradients(g, y, total)

    return sf.custom_root(lambda x: operator(x) - b, b, lambda _, guess: solve(operator, guess), solve)


@pytest.mark.parametrize(
    ("operator", "shape"),
    [(ring, (6,)), (lambda x: ring(x.T).T, (2, 3)), (lambda x: 2 * x + x.T, (3, 3))],
    ids=["ring", "rows", "transpose"],
)
def test_the_gradient_of_a_root_with_an_iterative_tangent_solve(operator, shape, mesh):
    b = randn(*shape)
    seed = b.cos()
    (gradient,) = vjp(lambda b: by_root(operator, b), sf.device_put(b, P("y")))[1](seed)
    assert_same(gradient, solved(operator, seed))


def test_the_devices_of_a_shard_map_solve_one_system(mesh):
    def halo_ring(x):
        before = sf.ppermute(x[-1:], "y", [(0, 1), (1, 2), (2, 0)])
        after = sf.ppermute(x[:1], "y", [(1, 0), (2, 1), (0, 2)])
        return 2.5 * x - torch.cat([before, x[:-1]]) - torch.cat([x[1:], after])

    @sf.shard_map(in_specs=P("y"), out_specs=P("y"))
    def root(b):
        return by_root(halo_ring, b, lambda x: sf.psum(x.sum(), "y"))

    b = randn(6)
    assert_same(vjp(root, b)[1](b.cos())[0], solved(ring, b.cos()))


def test_a_forward_rule_that_iterates_refuses_reverse_mode():
    b, f = randn(6), sf.custom_jvp(lambda b: solved(ring, b))
    f.defjvps(lambda tangent, *_: conjugate_gradients(ring, tangent))
    assert_same(torch.func.jvp(f, (b,), (b.cos(),))[1], solved(ring, b.cos()))
    with pytest.raises(sf.ShardingError, match="for an iterative solver a custom_root"):
        vjp(f, b)[1](b.cos())


def minimal_residuals(g, y, tolerance=1e-12):
    def step(x):
        image = g(residual := y - g(x))
        return x + residual * (residual * image).sum() / image.square().sum()

    return sf.while_loop(lambda x: (y - g(x)).norm() > tolerance, step, torch.zeros_like(y))


def skewed(x):
    return 8 * x + x.roll(1, 0) * torch.arange(3)


def skewed_root(b, tangent_solve):
    return sf.custom_root(lambda x: skewed(x) - b, b, lambda _, b: minimal_residuals(skewed, b), tangent_solve)


def test_a_while_loop_solves_the_transposed_system_to_its_tolerance_whatever_the_scale(driver, mesh):
    def pulled(b, seed):
        return vjp(lambda b: skewed_root(b, minimal_residuals), b)[1](seed)[0]

    ours, b = sharded(pulled, driver, mesh, P("y"), P("y")), randn(3)
    for scale in (1e-15, 0):
        expected = vjp(lambda b: solved(skewed, b), b)[1](scale * b.cos())[0]
        assert_same(ours(b, scale * b.cos()), expected, rtol=0, atol=1e-12 * scale)


def test_a_solver_that_calls_g_only_in_its_loop_keeps_the_plan(mesh):
    b = randn(6)
    found = sf.shard(grad(lambda b: by_root(ring, b).sin().sum()), in_specs=P("y"), fullgraph=True)(b)
    assert_same(found, grad(lambda b: solved(ring, b).sin().sum())(b))


@pytest.mark.parametrize(("outer", "inner"), [(jacrev, jacrev), (jacfwd, jacrev), (jacrev, jacfwd)])
@pytest.mark.slow
def test_second_derivatives_do_not_go_through_the_steps_of_a_solver(outer, inner):
    """The first derivative's system is solved in one step, which says nothing about any other direction."""

    def iterated(shift):
        return by_root(lambda x: ring(x) + shift * weights * x, torch.ones(3, dtype=shift.dtype)).sum()

    def direct(shift):
        return solved(lambda x: ring(x) + shift * weights * x, torch.ones(3, dtype=shift.dtype)).sum()

    weights, at = randn(3), 0 * randn(1)
    assert_same(outer(inner(iterated))(at), jacrev(jacrev(direct))(at))


@pytest.mark.slow
def test_a_batch_of_roots_has_a_transposed_system_for_each():
    batch = randn(2, 3)
    ours = grad(lambda bs: vmap(lambda b: skewed_root(b, minimal_residuals))(bs).square().sum())(batch)
    assert_same(ours, grad(lambda bs: sum(solved(skewed, b).square().sum() for b in bs))(batch))


@pytest.mark.parametrize(
    ("tangent_solve", "message"),
    [
        (lambda g, y: minimal_residuals(skewed, y), "never calls g"),
        (lambda g, y: minimal_residuals(skewed, y + 0 * g(y)), "far worse"),
    ],
)
def test_an_iterative_solver_of_another_system_is_refused(tangent_solve, message, driver, mesh):
    with pytest.raises((sf.ShardingError, RuntimeError), match=message):
        sharded(grad(lambda b: skewed_root(b, tangent_solve)[0]), driver, mesh, P("y"))(randn(3))


def test_a_solver_that_is_cut_short_is_not_refused():
    b = randn(3)
    ours = grad(lambda b: skewed_root(b, lambda g, y: minimal_residuals(g, y, 0.5))[0])(b)
    assert_same(ours, grad(lambda b: solved(skewed, b)[0])(b), rtol=0, atol=0.05)


def test_a_hessian_vector_product_of_a_root_is_planned_with_a_loop_as_its_solver(mesh):
    def halving(g, y):
        return sf.fori_loop(0, 40, lambda _, x: x - (g(x) - y) / 2, torch.zeros_like(y))

    def implicit(b):
        return sf.custom_root(lambda x: x.exp() - b, b, lambda *_: b.log(), halving).square().sum()

    def product(loss):
        return lambda b: torch.func.jvp(grad(loss), (b,), (b,))[1]

    b = 2 + randn(6).sin() / 2
    assert_same(sf.shard(product(implicit), fullgraph=True)(b), product(lambda b: b.log().square().sum())(b))


def test_a_counted_solver_keeps_its_plan(mesh):
    def tangent_solve(g, y):
        def step(_, x):
            residual = y - g(x)
            return x + residual * residual.square().sum() / ((residual * g(residual)).sum() + 1e-300)

        return sf.fori_loop(0, 12, step, torch.zeros_like(y))

    def operator(x):
        return ring(x) + 20 * x

    def pulled(b):
        return vjp(lambda b: sf.custom_root(lambda x: operator(x) - b, b, lambda _, x: x, tangent_solve), b)[1](b)[0]

    b = randn(6)
    assert_same(sf.shard(pulled, in_specs=P("y"), fullgraph=True)(b), solved(operator, b))


@pytest.mark.slow
def test_a_root_in_a_planned_loop_can_be_traced_again_beside_the_closures_of_its_first_trace(mesh):
    def iterated(g, y):
        return sf.while_loop(lambda x: (g(x) - y).norm() > 1e-12, lambda x: x + (y - g(x)) / 8, 0 * y)

    def twice(b, scale):
        def step(_, b):
            return sf.custom_root(lambda x: skewed(x) - scale * b, b, lambda *_: iterated(skewed, scale * b), iterated)

        return sf.fori_loop(0, 2, step, b)[0]

    b, scale = randn(3), randn(1)
    expected = 2 * scale * solved(skewed, solved(skewed, b))[0]
    for f in [sf.shard(twice, in_specs=(P("y"), P()), fullgraph=True) for _ in range(2)]:
        assert_same(grad(f, 1)(b, scale), expected)
