"""Loops beside JAX: small programs on one device, and a heat equation on as many host devices as ours."""

import argparse
import os
import statistics
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import shardfn as sf
from shardfn import P


def solver(scan, roll, steps):
    def step(k, u):
        return u + 0.1 * k * (roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u)

    return lambda k, u: scan(lambda u, _: (step(k, u), None), u, None, length=steps)[0]


def lorenz(lib, start, steps):
    """The paths of Lorenz systems, by Runge-Kutta steps."""

    def slope(state):
        x, y, z = state[..., 0], state[..., 1], state[..., 2]
        return lib.np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    def step(state, _, dt=2e-4):
        a = slope(state)
        b = slope(state + dt / 2 * a)
        c = slope(state + dt / 2 * b)
        state = state + dt / 6 * (a + 2 * b + 2 * c + slope(state + dt * c))
        return state, state

    return lib.scan(step, start, None, length=steps)[1]


def metropolis(lib, start, key):
    """Chains after 1,000 random-walk proposals in a double well. The key is part of the carry."""

    def energy(x):
        return ((x * x - 1) ** 2).sum(-1)

    def step(carry, _):
        x, key = carry
        key, for_move, for_test = lib.random.split(key, 3)
        proposal = x + 0.2 * lib.random.normal(for_move, x.shape)
        accepts = lib.np.log(lib.random.uniform(for_test, x.shape[:-1])) < energy(x) - energy(proposal)
        return (lib.np.where(accepts[..., None], proposal, x), key), None

    return lib.scan(step, (start, key), None, length=1000)[0][0]


def diffusion(lib, noise, key, betas, first, second, third):
    """Samples by ancestral steps, with an MLP for the score and a key for each step."""

    def step(x, own):
        key, beta = own
        score = lib.np.tanh(lib.np.tanh(x @ first + beta) @ second) @ third
        return (x + beta * score) / lib.np.sqrt(1 - beta) + lib.np.sqrt(beta) * lib.random.normal(key, x.shape), None

    return lib.scan(step, noise, (lib.random.split(key, len(betas)), betas), reverse=True)[0]


def small_programs(batch):
    """By name, each program with its arguments, as NumPy arrays. The integers are the words of a key."""
    rng, key = np.random.default_rng(0), np.array([0, 7])

    def normal(*shape):
        return rng.standard_normal(shape, dtype=np.float32)

    weights = [normal(rows, columns) / rows**0.5 for rows, columns in ((8, 64), (64, 64), (64, 8))]
    return {
        "Lorenz, 1,000 steps": (partial(lorenz, steps=1000), [normal(batch, 3)]),
        "Lorenz, 10,000 steps": (partial(lorenz, steps=10_000), [normal(batch, 3)]),
        "Metropolis": (metropolis, [normal(batch, 8), key]),
        "Diffusion": (diffusion, [normal(batch, 8), key, np.linspace(1e-4, 0.02, 200, dtype=np.float32), *weights]),
    }


class Contest:
    def __init__(self, devices, repeats, clock):
        self.repeats, self.clock = repeats, clock
        os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
        import jax  # which reads that flag once

        self.jax, self.mesh = jax, sf.make_mesh((devices,), ("d",))
        self.rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")), ("d",)), jax.P("d"))

    def seconds(self, fn):
        start = self.clock()
        fn()
        return self.clock() - start

    def medians(self, ours, theirs):
        """The two take turns, after one call each that is not counted."""
        times = [(self.seconds(ours), self.seconds(theirs)) for _ in range(self.repeats + 1)]
        return map(statistics.median, zip(*times[1:]))

    def arguments(self, size):
        fields = np.random.default_rng(0).random((2, size, size), dtype=np.float32)
        ours = [sf.device_put(torch.from_numpy(field), sf.NamedSharding(self.mesh, P("d"))) for field in fields]
        return ours, [self.jax.device_put(field, self.rows) for field in fields]

    def shard(self, fn, **options):
        return sf.shard(fn, mesh=self.mesh, in_specs=P("d"), out_specs=P("d"), fullgraph=True, **options)

    def on_one_device(self, program, arrays):
        jax, whole = self.jax, sf.NamedSharding(sf.make_mesh((1,), ("d",)), P())
        ours = sf.device_put([torch.from_numpy(array) for array in arrays], whole)
        theirs = jax.device_put([array.astype(np.uint32) if array.dtype == np.int64 else array for array in arrays])
        with_torch = partial(program, SimpleNamespace(scan=sf.scan, random=sf.random, np=torch))
        f = sf.shard(with_torch, mesh=whole.mesh, fullgraph=True, compile=True)
        g = jax.jit(partial(program, SimpleNamespace(scan=jax.lax.scan, random=jax.random, np=jax.numpy)))
        np.testing.assert_allclose(sf.device_get(f(*ours)).numpy(), g(*theirs), rtol=1e-3, atol=1e-3)
        return self.medians(lambda: f(*ours), lambda: g(*theirs).block_until_ready())

    def planning(self, steps):
        jax, (ours, theirs) = self.jax, self.arguments(256)

        def plan():
            sf.clear_caches()
            solve = solver(sf.scan, torch.roll, steps)
            self.shard(torch.func.grad(lambda k, u: solve(k, u).square().sum())).plan(*ours)

        def compile_():
            jax.clear_caches()
            solve = solver(jax.lax.scan, jax.numpy.roll, steps)
            jax.jit(jax.grad(lambda k, u: (solve(k, u) ** 2).sum()), out_shardings=self.rows).lower(*theirs).compile()

        return self.medians(plan, compile_)

    def running(self, size, **options):
        jax, (ours, theirs) = self.jax, self.arguments(size)
        f = self.shard(solver(sf.scan, torch.roll, 100), **options)
        g = jax.jit(solver(jax.lax.scan, jax.numpy.roll, 100), out_shardings=self.rows)
        np.testing.assert_allclose(sf.device_get(f(*ours)).numpy(), g(*theirs), atol=1e-4)
        return self.medians(lambda: f(*ours), lambda: g(*theirs).block_until_ready())

    def plain(self, size):
        """A Python loop in plain torch, on one device."""

        def loop(step, u, xs, length):
            for _ in range(length):
                u, _ = step(u, None)
            return u, None

        jax, (ours, theirs) = self.jax, self.arguments(size)
        f, fields = solver(loop, torch.roll, 100), sf.device_get(ours)
        g = jax.jit(solver(jax.lax.scan, jax.numpy.roll, 100), out_shardings=self.rows)
        return self.medians(lambda: f(*fields), lambda: g(*theirs).block_until_ready())


def show(title, results):
    table = Table("", "ms", "JAX, ms", "ratio", title=title)
    for name, (ours, theirs) in results.items():
        table.add_row(name, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}")
    Console().print(table)


def small(contest):
    results = {
        f"{name}, a batch of {batch}": contest.on_one_device(program, arrays)
        for batch in (1, 256)
        for name, (program, arrays) in small_programs(batch).items()
    }
    show("One device, compile=True", results)


def heat(contest):
    results = {
        "Plan the gradient of 10 steps": contest.planning(10),
        "Plan the gradient of 10,000 steps": contest.planning(10_000),
    }
    for size in (256, 1024):
        results |= {
            f"100 steps on {size} x {size}": contest.running(size),
            f"{size}, compile=True": contest.running(size, compile=True),
            f"{size}, plain torch on one device": contest.plain(size),
        }
    show(f"The heat equation on {contest.mesh.size} devices in one process", results)


def main():
    parts = {"small": small, "heat": heat}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--cpu-time", action="store_true", help="add up all threads' time, as a busy machine needs")
    options = parser.parse_args()
    contest = Contest(options.devices, options.repeats, time.process_time if options.cpu_time else time.perf_counter)
    for name in options.parts:
        parts[name](contest)


if __name__ == "__main__":
    main()
