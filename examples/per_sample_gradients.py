"""Per-sample gradients with clipping, as in DP-SGD. The samples are split over `data` and the weights over `model`."""

import torch
from torch.func import grad, vmap

import shardfn as sf
from shardfn import P


def loss(params, x, y):
    return (torch.tanh(x @ params["up"]) @ params["down"] - y).square().sum()


def clipped_gradient(params, xs, ys, limit=1.0):
    grads = vmap(grad(loss), (None, 0, 0))(params, xs, ys)
    norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
    scale = (limit / norms).clamp(max=1)
    return {name: torch.tensordot(scale, g, 1) / len(xs) for name, g in grads.items()}


def run(mesh):
    """The result on the mesh, and on one device."""
    torch.manual_seed(0)
    args = {"up": torch.randn(8, 12), "down": torch.randn(12, 4)}, torch.randn(10, 8), torch.randn(10, 4)
    specs = {"up": P(None, "model"), "down": P("model")}
    sharded = sf.shard(clipped_gradient, mesh=mesh, in_specs=(specs, P("data"), P("data")), out_specs=specs)
    return sharded(*args), clipped_gradient(*args)


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
