"""Random models and losses, cut into random turns and stages, compared with one device.

A seed decides everything. For a long run: `python tests/random_models.py --count 500`, or with `--ranks` on four ranks.
"""

import argparse
import math
import random
import sys
import traceback
import warnings

import torch
import torch.nn.functional as F
from harness import Ranks, assert_same, randn

import shardfn as sf
from shardfn import P

WIDTH, TOKENS = 6, 3
MESHES = (1, 1, 1), (1, 2, 1), (1, 2, 2), (1, 1, 3), (2, 1, 1), (2, 2, 1), (2, 2, 2), (3, 1, 2), (4, 1, 1)

# Each line makes the next `h`, of shape (rows, TOKENS, WIDTH), from a new weight `w` and bias `b`.
LAYERS = """
    F.linear(h, w, b).tanh()
    h + F.gelu(h @ w) * b
    F.layer_norm(h @ w, (WIDTH,), b)
    (h @ w).sin() + first
    (h @ tied).tanh() * b + h @ w
    (h @ w).tanh() * mask[..., None]
    (h.transpose(0, 1) @ w).softmax(-1).transpose(0, 1)
    (h.flatten(0, 1) @ w).tanh().view_as(h)
    (h @ w).cumsum(1).tanh()
    F.scaled_dot_product_attention(h[:, None] @ w, h[:, None], h[:, None], is_causal=True)[:, 0]
    sf.remat(lambda h, w: (h @ w).tanh())(h, w)
    sf.scan(lambda h, _: ((h @ w).tanh(), None), h, length=2)[0]
    sf.cond(b.sum() > 0, lambda: h @ w, lambda: h @ (w + tied)).tanh()
    h + sf.cond(b.sum() > 0, lambda: (h @ w).mean(), lambda: w.mean())
    (h @ w).tanh() + torch.arange(len(h))[:, None, None] / 7
"""
DRAWING = """
    F.dropout(h @ w, 0.3).tanh()
    (h @ w).tanh() + torch.randn_like(h) * b
    F.dropout(h.flatten(0, 1) @ w, 0.5).view_as(h)
    F.scaled_dot_product_attention(h[:, None] @ w, h[:, None], h[:, None], dropout_p=0.2)[:, 0]
"""
MIXING_ROWS = """
    (h @ w).tanh() - h.mean(0)
    (h @ w).tanh().roll(1, 0)
    (h @ w).tanh() / h.abs().amax().detach()
    F.batch_norm(h.flatten(0, 1) @ w, None, None, b, training=True).view_as(h)
"""
LOSSES = """
    h.square().mean()
    h.square().sum()
    F.cross_entropy(h.flatten(0, 1), labels.flatten())
    F.cross_entropy(h.mT, labels, weight=torch.arange(1.0, 1 + WIDTH, dtype=h.dtype), label_smoothing=0.1)
    F.cross_entropy(h[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / mask.sum()
    (h.sum(-1) * mask).sum() / mask.sum()
    F.mse_loss(h, x) + 0.1 * tied.square().sum()
    F.cross_entropy(h[:, 0] @ h[:, 1].T, torch.arange(len(h)))
    h.softmax(-1).mean((0, 1)).square().sum() + h.abs().mean()
    h.var()
    h.sum((1, 2)).logsumexp(0)
    (h.square().sum() + 1).sqrt()
    -F.logsigmoid(h[: len(h) // 2] - h[len(h) // 2 : len(h) // 2 * 2]).mean()
"""


def _pick(rng, lines):
    return rng.choice([line.strip() for line in lines.splitlines() if line.strip()])


def _under_a_limit(fn, share, options):
    """With no stages, the planner must find the turns itself. If nothing fits, there is no limit."""

    def run(*args):
        own = options if "stages" in options else options | {"microbatches": 1}
        limited = sf.shard(fn, memory_limit=share * sf.shard(fn, **own).plan(*args).peak_bytes, **own)
        try:
            limited.plan(*args)
        except sf.ShardingError as error:
            assert "memory_limit" in str(error)
            limited = sf.shard(fn, **options)
        return limited(*args)

    return run


class Model:
    """`mode` is how it is run: a pure step, the ordinary loop, a forward pass alone, or one with `backward` outside."""

    def __init__(self, seed, devices=None, staged=False):
        rng = random.Random(seed)
        shapes = [shape for shape in MESHES if (shape[0] > 1) == staged and devices in (None, math.prod(shape))]
        self.mesh_shape = rng.choice(shapes)
        self.mode = rng.choice(["pure", "loop", "loop", "forward", *([] if staged else ["outside"])])
        self.options, stages = {"microbatches": rng.randint(2 - staged, 5)}, self.mesh_shape[0]
        if staged:
            self.options |= {"stages": "pp", "schedule": rng.choice(["gpipe", "1f1b", "interleaved", "zero_bubble"])}
            if self.options["schedule"] == "interleaved":
                self.options |= {"chunks": 2, "microbatches": stages * rng.randint(1, 2)}
            stages *= 1 + (self.options["schedule"] in ("interleaved", "zero_bubble"))
        families = rng.choices([LAYERS, DRAWING, MIXING_ROWS], [16, 3, 1], k=max(rng.randint(2, 4), stages))
        self.layers, self.loss, self.draws = [_pick(rng, f) for f in families], _pick(rng, LOSSES), DRAWING in families
        self.batch_spec = rng.choice([P(), P("a"), P("a"), P("b"), P(("a", "b")), P("a", "b")])
        self.weight_spec = rng.choice([P(), P("a"), P("b")])
        rows = rng.choice([5, 7, 8, 12, 12, 14])
        self.limit = rng.choice([None, None, None, 0.8, 0.6])
        """A share of the fastest plan's peak."""
        self.weights = [randn(WIDTH, WIDTH, seed=seed + at) / 2 for at in range(len(families) + 1)]
        self.weights += [randn(WIDTH, seed=seed + at) for at in range(len(families))]
        labels = torch.tensor([[rng.randrange(WIDTH) for _ in range(TOKENS)] for _ in range(rows)])
        labels[: rng.randrange(rows - 1)] = -100  # so that whole turns have no label
        self.batch = randn(rows, TOKENS, WIDTH, seed=seed), labels
        lines = [f"w, b = weights[{1 + at}], weights[{-1 - at}]; h = {line}" for at, line in enumerate(self.layers)]
        head = ["tied, mask = weights[0], labels >= 0", "h = first = (x @ tied).tanh()"]
        self.source = "\n    ".join(["def forward(weights, x, labels):", *head, *lines, f"return {self.loss}, h"])

    def outcome(self, shard, place):
        """What the function returns, with the gradients or the trained weights."""
        scope = {"torch": torch, "F": F, "sf": sf, "WIDTH": WIDTH}
        exec(self.source, scope)
        forward, weights = scope["forward"], place([w.clone() for w in self.weights])
        torch.manual_seed(0)
        if self.mode == "pure":
            step = torch.func.grad_and_value(forward, has_aux=True)
            return shard(step, (None, self.batch_spec, self.batch_spec))(weights, *self.batch)
        weights = [torch.nn.Parameter(w, self.mode != "forward") for w in weights]
        if self.mode != "loop":
            loss, h = shard(lambda *batch: forward(weights, *batch), self.batch_spec)(*self.batch)
            return loss, h, torch.autograd.grad(loss, weights, materialize_grads=True) if loss.requires_grad else ()
        optimizer = torch.optim.SGD(weights, 0.1, momentum=0.9)

        def train(*batch):
            optimizer.zero_grad()
            loss, _ = forward(weights, *batch)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(weights, 0.5)
            optimizer.step()
            return loss.detach(), norm

        step = shard(train, self.batch_spec)
        return [step(*self.batch) for _ in range(2)], [w.detach() for w in weights]

    def check(self):
        mesh = sf.make_mesh(self.mesh_shape, ("pp", "a", "b"))

        def shard(fn, specs):
            options = {"mesh": mesh, "in_specs": specs, "fullgraph": True, **self.options}
            return _under_a_limit(fn, self.limit, options) if self.limit else sf.shard(fn, **options)

        cut = self.outcome(shard, lambda weights: sf.device_put(weights, sf.NamedSharding(mesh, self.weight_spec)))
        # Sharded draws have a stream of their own, so the reference for those is the uncut function.
        whole = self.outcome(lambda fn, specs: sf.shard(fn, mesh=mesh) if self.draws else fn, lambda weights: weights)
        assert_same(cut, sf.device_get(whole))

    def __str__(self):
        specs = f"{len(self.batch[0])} rows {self.batch_spec}, weights {self.weight_spec}"
        return f"{self.mode} on mesh {self.mesh_shape}, {self.options}, limit {self.limit}: {specs}\n{self.source}"


def failures(seeds, devices=None, staged=False):
    """A report on each model that goes wrong."""
    reports = []
    with warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            model = Model(seed, devices, staged)
            try:
                model.check()
            except Exception:
                reports.append(f"seed {seed}, {model}\n{traceback.format_exc(limit=-6)}")
    return reports


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--ranks", action="store_true")
    parser.add_argument("--stages", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ranks, failed = Ranks(4), 0
    for seed in range(options.start, options.start + options.count):
        args = [seed], 4 if options.ranks else None, options.stages
        for report in max(ranks(failures, *args), key=len) if options.ranks else failures(*args):
            failed += 1
            print(report, flush=True)
    ranks.close()
    print(f"{options.count} models, {failed} failures")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
