"""Expert parallelism. Each device along `model` holds one expert, and tokens travel to theirs by `all_to_all`."""

import torch
from torch.func import grad_and_value

import shardfn as sf
from shardfn import P


def mixture(router, experts, x):
    weight, choice = (x @ router).softmax(-1).max(-1)
    return weight[:, None] * torch.tanh(torch.einsum("td,tde->te", x, experts[choice]))


def parallel_mixture(router, experts, x):
    weight, choice = (x @ router).softmax(-1).max(-1)
    # Each expert has a slot for every token, so none is dropped. A real model would allow fewer.
    slots = choice, torch.arange(len(x), device=x.device)
    outbox = x.new_zeros(sf.axis_size("model"), *x.shape).index_put(slots, x)
    inbox = sf.all_to_all(outbox, "model", 0, 0)
    replies = sf.all_to_all(torch.tanh(inbox @ experts[0]), "model", 0, 0)
    return weight[:, None] * replies[slots]


def run(mesh):
    """The gradients and the loss on the mesh, and on one device."""
    torch.manual_seed(0)
    count, tokens = mesh.shape["model"], P(("data", "model"))
    args = torch.randn(8, count), torch.randn(count, 8, 8) / 3, torch.randn(4 * mesh.size, 8)

    def with_gradients(layer):
        return grad_and_value(lambda *args: layer(*args).square().mean(), (0, 1))(*args)

    sharded = sf.shard_map(parallel_mixture, mesh=mesh, in_specs=(P(), P("model"), tokens), out_specs=tokens)
    return with_gradients(sharded), with_gradients(mixture)


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
