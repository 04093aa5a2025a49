"""`shardfn.random` against JAX, on plain and sharded tensors, and under every transform."""

import types

import numpy as np
import pytest
import torch
from _dtensor_core.tensor.test_random import Allocations
from harness import assert_same, mesh_2x3, randn, sharded
from torch.func import grad, jvp, vmap

import shardfn as sf
from shardfn import P, random

LOGITS = randn(7, 5, dtype=torch.float32)

# Each takes a random module, a key, and the module of its arrays and dtypes.
EXACT = {
    "split": lambda r, k, xp: r.split(k, (3, 4)),
    "fold_in": lambda r, k, xp: r.fold_in(r.fold_in(k, 0xFFFFFFF0), xp.asarray(7)),
    **{
        f"bits-{name}": lambda r, k, xp, name=name, **options: r.bits(k, (7, 5), getattr(xp, name), **options)
        for name in ("uint8", "uint16", "uint32")
    },
    **{
        f"uniform-{name}": lambda r, k, xp, name=name, **options: r.uniform(
            k, (70, 50), getattr(xp, name), -1.3, 2.9, **options
        )
        for name in ("float16", "bfloat16", "float32")
    },
    "uniform": lambda r, k, xp, **options: r.uniform(k, (7, 5), **options),
    "uniform-scalar": lambda r, k, xp: r.uniform(k),
    "uniform-empty": lambda r, k, xp, **options: r.uniform(k, (0, 5), **options),
    "bernoulli": lambda r, k, xp, **options: r.bernoulli(k, 0.3, (7, 5), **options),
    "randint": lambda r, k, xp, **options: r.randint(k, (7, 5), -3, 1000, **options),
    "randint-wide": lambda r, k, xp, **options: r.randint(k, (7, 5), xp.arange(5), 2_000_000_000, **options),
    "categorical": lambda r, k, xp, **options: r.categorical(k, xp.logits, 0, (4, 5), **options),
    "categorical-distinct": lambda r, k, xp, **options: r.categorical(k, xp.logits, -1, (3, 7), False, **options),
    "permutation": lambda r, k, xp: r.permutation(k, 2000),
    "permutation-of-columns": lambda r, k, xp, **options: r.permutation(k, xp.logits, 1, **options),
    "permutation-independent": lambda r, k, xp, **options: r.permutation(k, xp.logits, 0, True, **options),
}
ROUNDED = {
    "normal": lambda r, k, xp, **options: r.normal(k, (70, 50), **options),
    "normal-complex": lambda r, k, xp, **options: r.normal(k, (7, 5), xp.complex64, **options),
}
DRAWS = EXACT | ROUNDED
SAMPLERS = [name for name in DRAWS if name not in ("split", "fold_in", "uniform-scalar", "permutation")]


def ours(name, key, **options):
    names = "asarray arange uint8 uint16 uint32 float16 bfloat16 float32 complex64".split()  # noqa: SIM905
    arrays = types.SimpleNamespace(**{name: getattr(torch, name) for name in names}, logits=LOGITS)
    return DRAWS[name](random, key, arrays, **options)


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax", reason="the comparison needs the jax extra")
    with jax.enable_x64(False):
        yield jax


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.slow
def test_a_draw_equals_jaxs(jax, name):
    arrays = types.SimpleNamespace(**vars(jax.numpy), logits=jax.numpy.asarray(LOGITS.numpy()))
    expected = np.array(DRAWS[name](jax.random, jax.random.PRNGKey(-7), arrays).tolist())
    slack = 0 if name in EXACT else 2e-5
    np.testing.assert_allclose(np.array(ours(name, random.key(-7)).tolist()), expected, rtol=slack, atol=slack)


def test_draws_of_64_bits_equal_jaxs(jax):
    with jax.enable_x64(True):
        theirs, key = jax.random.key(5 << 40), random.key(5 << 40)
        assert random.bits(key, (9,), torch.uint64).tolist() == jax.random.bits(theirs, (9,)).tolist()
        assert random.uniform(key, (9,), torch.float64).tolist() == jax.random.uniform(theirs, (9,)).tolist()
        assert random.normal(key, (9,), torch.float64).tolist() == pytest.approx(
            jax.random.normal(theirs, (9,)).tolist()
        )


@pytest.mark.parametrize("name", SAMPLERS)
def test_out_sharding_changes_no_value(mesh, driver, name):
    drawn = sharded(lambda key: ours(name, key, out_sharding=P("y", "x")), driver, mesh, P())(random.key(3))
    assert drawn.spec == P("y", "x") or not drawn.numel()
    assert_same(drawn, ours(name, random.key(3)), **({"rtol": 0, "atol": 0} if name in EXACT else {}))


def test_ranks_draw_jaxs_values_without_a_collective(jax, ranks, driver):
    def run():
        def draw(key):
            return random.uniform(random.fold_in(random.split(key)[1], 4), (7, 5), out_sharding=P("x", "y"))

        with mesh_2x3(), sf.count_collectives(limit=0):
            drawn = (sf.shard(draw, fullgraph=True) if driver == "shard" else draw)(random.key(3))
        return drawn.full_tensor().tolist()

    key = jax.random.fold_in(jax.random.split(jax.random.key(3))[1], 4)
    assert ranks(run) == [jax.random.uniform(key, (7, 5)).tolist()] * 6


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, x: random.normal(key, x.shape, out_sharding=P("x", "y")),
        lambda key, x: random.bernoulli(key, x),
        lambda key, x: random.categorical(key, x[..., None]),
        lambda key, x: sf.shard(lambda key: random.normal(key, x.shape), out_specs=P("x", "y"))(key),
        lambda key, x: vmap(lambda key: random.uniform(key, (15,)))(
            sf.device_put(random.split(key, 360), P(("x", "y")))
        ),
    ],
    ids=["out_sharding", "p", "logits", "out_specs", "keys"],
)
def test_each_device_draws_only_its_block(mesh, draw):
    x = sf.device_put(torch.full((60, 90), 0.5), P("x", "y"))
    draw(random.key(0), x)
    with Allocations() as seen:
        draw(random.key(0), x)
    assert seen.largest == 60 * 90 // 6


def test_in_shard_map_devices_differ_only_if_their_keys_do(anywhere, driver):
    def run():
        def body(key):
            return random.uniform(key, (2,)), random.uniform(random.fold_in(key, sf.axis_index("y")), (1, 2))

        with mesh_2x3() as mesh:
            mapped = sf.shard_map(body, in_specs=P(), out_specs=(P(), P("y")))
            return sf.device_get(sharded(mapped, driver, mesh, P())(random.key(1)))

    key = random.key(1)
    each = torch.stack([random.uniform(random.fold_in(key, index), (2,)) for index in range(3)])
    for actual in anywhere(run):
        assert_same(actual, (random.uniform(key, (2,)), each), rtol=0, atol=0)


@pytest.mark.parametrize("where", ["plain", "eager", "shard"])
@pytest.mark.parametrize("name", ["split", "fold_in", "bits-uint32", "normal", "randint", "categorical", "permutation"])
def test_vmap_over_keys_is_a_loop(mesh, where, name):
    keys, mapped = random.split(random.key(2), (2, 3)), vmap(vmap(lambda key: ours(name, key)), in_dims=1)
    actual = (mapped if where == "plain" else sharded(mapped, where, mesh, P("x", "y")))(keys)
    assert_same(actual, torch.stack([torch.stack([ours(name, key) for key in row]) for row in keys.unbind(1)]))


def test_vmap_over_seeds_data_and_parameters(mesh, driver):
    def draw(seed, p):
        shared = random.bernoulli(random.key(0), p)
        return shared, random.normal(random.fold_in(random.key(seed), seed), (5,), out_sharding=P("y"))

    seeds, ps = torch.arange(7), LOGITS.sigmoid()
    expected = [torch.stack(parts) for parts in zip(*(sf.device_get(draw(*one)) for one in zip(seeds, ps)))]
    assert_same(list(sharded(vmap(draw), driver, mesh, P("x"), P("x"))(seeds, ps)), expected)


def test_derivatives_pass_through_the_parameters(mesh, driver):
    def derivatives(key, x):
        def loss(x):
            return (random.uniform(key, x.shape, maxval=x.exp()) + random.permutation(key, x).cumsum(0)).sum()

        return grad(loss)(x), jvp(lambda x: x * random.normal(key, x.shape), (x,), (torch.ones_like(x),))[1]

    key = random.key(4)
    counts = torch.arange(7.0, 0, -1)[random.permutation(key, 7).argsort(), None]
    expected = random.uniform(key, (7, 5)) * LOGITS.exp() + counts, random.normal(key, (7, 5))
    assert_same(derivatives(key, LOGITS), expected)
    assert_same(sharded(derivatives, driver, mesh, P(), P("x", "y"))(key, LOGITS), expected)


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 256, torch.uint8), (-5, 1 << 40, torch.int64), (-(1 << 63), 1 << 62, torch.int64)]
)
def test_integers_fill_their_range(low, high, dtype):
    shares = (random.randint(random.key(0), (4000,), low, high, dtype).double() - low) / float(high - low)
    assert 0 <= shares.min() < 0.01 and 0.99 < shares.max() < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: random.normal(0, (3,)), r"random.key\(seed\)"),
        (lambda key: random.normal(random.split(key), (3,)), "vmap"),
        (lambda key: random.normal(key, (-1,)), "random.normal"),
        (lambda key: random.normal(key, (3,), torch.int32), "must be one of"),
        (lambda key: random.key(1.5), "one integer"),
        (lambda key: random.fold_in(key, torch.arange(3)), "one integer"),
        (lambda key: random.uniform(key, (3,), minval=torch.zeros(2)), "does not broadcast"),
        (lambda key: random.uniform(key, (3,), out_sharding=P("x")), "no mesh"),
        (lambda key: random.categorical(key, LOGITS, 2), "has the dim 2"),
        (lambda key: random.categorical(key, LOGITS, shape=(6, 7), replace=False), "at most 5 draws"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(sf.ShardingError, match=message):
        call(random.key(0))
