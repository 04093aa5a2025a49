"""The samplers that are made of others: JAX's values, on any layout and under every transform."""

import types

import numpy as np
import pytest
import torch
from harness import assert_same, randn, sharded
from torch.func import grad, jvp, vmap

import shardfn as sf
from shardfn import P, random

ARRAYS = {
    "a": torch.tensor([0.05, 0.7, 1.0, 3.0, 400.0]),
    "table": randn(3, 9, dtype=torch.float32),
    "p": torch.tensor([3.0, 0, 1, 2, 5, 1, 1, 0.5, 4]),
    "cov": torch.eye(5) + 0.5,
}
DRAWS = {
    "exponential": lambda r, k, v, **options: r.exponential(k, (7, 5), **options),
    "gumbel": lambda r, k, v, **options: r.gumbel(k, (7, 5), **options),
    "gumbel-high": lambda r, k, v, **options: r.gumbel(k, (7, 5), mode="high", **options),
    "gamma": lambda r, k, v, **options: r.gamma(k, v.a, (70, 5), **options),
    "truncated": lambda r, k, v, **options: r.truncated_normal(k, -(v.table[:, :1] ** 2), v.a, **options),
    "multivariate": lambda r, k, v, **options: r.multivariate_normal(k, v.a, v.cov, (7,), **options),
    "choice": lambda r, k, v, **options: r.choice(k, 9, (7, 5), **options),
    "choice-distinct": lambda r, k, v, **options: r.choice(k, v.table, (2, 3), False, axis=1, **options),
    "choice-weighted": lambda r, k, v, **options: r.choice(k, v.table, (50,), p=v.p, axis=-1, **options),
    "choice-both": lambda r, k, v, **options: r.choice(k, 9, (2, 4), False, v.p, **options),
}


def ours(name, key, arrays=ARRAYS, **options):
    return DRAWS[name](random, key, types.SimpleNamespace(**arrays), **options)


@pytest.mark.slow
def test_draws_and_the_gradient_of_gamma_equal_jaxs():
    jax = pytest.importorskip("jax", reason="the comparison needs the jax extra")
    with jax.enable_x64(False):
        arrays = types.SimpleNamespace(**{name: jax.numpy.asarray(x.numpy()) for name, x in ARRAYS.items()})
        for name, draw in DRAWS.items():
            expected = draw(jax.random, jax.random.key(4), arrays)
            np.testing.assert_allclose(ours(name, random.key(4)), expected, rtol=1e-4, atol=1e-5, err_msg=name)
        expected = jax.grad(lambda a: jax.random.gamma(jax.random.key(4), a, (9, 5)).sum())(arrays.a)
    found = grad(lambda a: random.gamma(random.key(4), a, (9, 5)).sum())(ARRAYS["a"])
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("driver", [pytest.param("eager", marks=pytest.mark.slow), "shard"])
def test_no_layout_and_no_batch_changes_a_draw(name, driver, mesh):
    run = sharded(lambda key, arrays: ours(name, key, arrays, out_sharding=P("y", "x")), driver, mesh, P(), P("x"))
    keys = random.split(random.PRNGKey(3))
    for key, expected in zip(random.key_data(keys), vmap(lambda key: ours(name, key))(keys)):
        assert_same(drawn := run(key, ARRAYS), expected)
        assert drawn.spec == P("y", "x")


def test_gamma_has_its_distribution_and_the_slope_of_its_mean():
    a, count = ARRAYS["a"].double(), 4000
    values, slopes = jvp(lambda a: random.gamma(random.key(0), a, (count, 5), a.dtype), (a,), (torch.ones_like(a),))
    levels = torch.special.gammainc(a, values).sort(0).values
    assert (levels - torch.linspace(0, 1, count)[:, None]).abs().max() < 1.95 / count**0.5  # Kolmogorov, at 0.1%
    assert_same(slopes.mean(0), torch.ones_like(a), rtol=0, atol=0.15)


def test_gamma_is_differentiated_in_a_loop_in_shard_map(mesh):
    def total(a, keys):
        return sf.map(lambda key: random.gamma(key, a), keys).sum()

    mapped = sf.shard_map(lambda *args: sf.psum(total(*args), "x"), in_specs=(P(), P("x")), out_specs=P())
    args = ARRAYS["a"], random.split(random.key(0), 4)
    assert_same(sf.shard(grad(mapped), fullgraph=True)(*args), grad(total)(*args))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda key: grad(grad(lambda a: random.gamma(key, a)))(torch.tensor(2.0)), "second derivative"),
        (lambda key: random.gamma(key, torch.ones(3), (2,)), "broadcast"),
        (lambda key: random.truncated_normal(key, torch.zeros(2), torch.ones(3)), "broadcast"),
        (lambda key: random.multivariate_normal(key, torch.zeros(2), torch.eye(3)), "cov of shape"),
        (lambda key: random.choice(key, 3, (4,), replace=False), "without replacement"),
        (lambda key: random.choice(key, 3, p=torch.ones(2)), r"shape \(3,\)"),
        (lambda key: random.exponential(key, dtype=torch.int64), "dtype"),
        (lambda key: random.key_data(0), "takes keys"),
    ],
)
def test_bad_input_is_refused(draw, message):
    with pytest.raises(sf.ShardingError, match=message):
        draw(random.key(0))


def test_numpy_arrays_draw_what_tensors_do():
    key, p = random.key(1, impl="threefry2x32"), np.linspace(0.1, 0.9, 5)[::-1]

    def draws(p, rows):
        return (
            random.choice(key, rows, (9,), p=p),
            random.permutation(key, rows),
            random.bernoulli(key, p),
            random.uniform(key, (5,), minval=p),
            random.randint(key, (5,), rows, 9),
            random.gamma(key, p),
        )

    assert_same(draws(p, np.arange(5)), draws(torch.tensor(p.copy()).float(), torch.arange(5)))
    with pytest.raises(sf.ShardingError, match="only generator"):
        random.key(1, impl="rbg")


def test_a_0d_numpy_array_is_a_count():
    key = random.key(0)
    assert_same(random.choice(key, np.array(5), (3,)), random.choice(key, 5, (3,)))
    assert_same(random.permutation(key, np.array(5)), random.permutation(key, 5))
