"""A pipeline by `ppermute`. Each device along `model` holds one layer, and microbatches pass down the line."""

import torch
from torch.func import grad_and_value

import shardfn as sf
from shardfn import P


def layer(w, x):
    return torch.tanh(x @ w)


def loss(weights, microbatches):
    x = microbatches
    for w in weights:
        x = layer(w, x)
    return x.square().mean()


def pipelined_loss(weights, microbatches):
    stages, stage, count = sf.axis_size("model"), sf.axis_index("model"), len(microbatches)
    onward, x, finished = [(i, i + 1) for i in range(stages - 1)], microbatches[0], []
    for tick in range(count + stages - 1):
        if tick:
            x = torch.where(stage == 0, microbatches[min(tick, count - 1)], sf.ppermute(x, "model", onward))
        x = sf.remat(layer)(weights[0], x)
        finished.append(x)
    own = torch.stack(finished[stages - 1 :]).square().mean()
    return sf.psum(torch.where(stage == stages - 1, own, 0), "model")


def run(mesh):
    """The gradient and the loss on the mesh, and on one device."""
    torch.manual_seed(0)
    args = torch.randn(mesh.shape["model"], 8, 8) / 2, torch.randn(4, 6, 8)
    # Only `model` is manual. `shard` splits each microbatch over `data`.
    pipelined = sf.shard_map(pipelined_loss, in_specs=(P("model"), P()), out_specs=P(), axis_names={"model"})
    sharded = sf.shard(grad_and_value(pipelined), mesh=mesh, in_specs=(P("model"), P(None, "data")))
    return sharded(*args), grad_and_value(loss)(*args)


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
