"""Second-order meta-learning (MAML): a gradient through a gradient step. Tasks are split over `data`."""

import torch
from torch.func import grad, vmap

import shardfn as sf
from shardfn import P


def loss(params, x, y):
    return (torch.tanh(x @ params["up"]) @ params["down"] - y).square().mean()


def adapted_loss(params, x, y):
    """The loss on a task's last five points, after one step on the others."""
    grads = grad(loss)(params, x[:-5], y[:-5])
    return loss({name: params[name] - 0.05 * grads[name] for name in params}, x[-5:], y[-5:])


def meta_gradient(params, xs, ys):
    return grad(lambda params: vmap(adapted_loss, (None, 0, 0))(params, xs, ys).mean())(params)


def run(mesh):
    """The result on the mesh, and on one device."""
    torch.manual_seed(0)
    xs, phases = torch.randn(7, 12, 1), torch.rand(7, 1, 1)
    args = {"up": torch.randn(1, 16), "down": torch.randn(16, 1) / 4}, xs, torch.sin(xs + phases)
    specs = {"up": P(None, "model"), "down": P("model")}
    sharded = sf.shard(meta_gradient, mesh=mesh, in_specs=(specs, P("data"), P("data")), out_specs=specs)
    return sharded(*args), meta_gradient(*args)


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
