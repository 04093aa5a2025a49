"""An ensemble by `vmap`. The members are split over `model` and the batch over `data`."""

import torch
from torch import nn
from torch.func import functional_call, grad, stack_module_state, vmap

import shardfn as sf
from shardfn import P


def run(mesh):
    """The members' parameters after a step of training on the mesh, and on one device."""
    torch.manual_seed(0)
    members = [nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).requires_grad_(False) for _ in range(6)]

    def loss(params, x, labels):
        return nn.functional.cross_entropy(functional_call(members[0], params, x), labels)

    def step(params, x, labels):
        grads = vmap(grad(loss), (0, None, None))(params, x, labels)
        return {name: params[name] - 0.1 * grads[name] for name in params}

    args = stack_module_state(members)[0], torch.randn(10, 8), torch.randint(3, (10,))
    sharded = sf.shard(step, mesh=mesh, in_specs=(P("model"), P("data"), P("data")), out_specs=P("model"))
    return sharded(*args), step(*args)


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
