"""Causal ring attention. The sequence is split over `model`, and keys and values go round it by `ppermute`."""

import torch
import torch.nn.functional as F

import shardfn as sf
from shardfn import P


def ring_attention(q, k, v):
    ways, here, length = sf.axis_size("model"), sf.axis_index("model"), q.shape[-2]
    ring, places = [(i, (i + 1) % ways) for i in range(ways)], torch.arange(length, device=q.device)
    top, total, out = torch.full_like(q[..., :1], -torch.inf), 0, 0
    for step in range(ways):
        if step:
            k, v = sf.ppermute((k, v), "model", ring)
        future = (here - step) % ways * length + places > here * length + places[:, None]
        scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        # A running softmax. The first block holds the diagonal, so `top` is finite from then on.
        old, top = top, torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - top).exp(), (old - top).exp()
        total, out = total * decay + weights.sum(-1, keepdim=True), out * decay + weights @ v
    return out / total


def run(mesh):
    """The output and its gradients on the mesh, and on one device."""
    torch.manual_seed(0)
    q, k, v, cotangent = torch.randn(4, 2, 4, 12, 8)
    spec = P("data", None, "model")

    def with_gradients(attention):
        out, pull_back = torch.func.vjp(attention, q, k, v)
        return out, pull_back(cotangent)

    sharded = sf.shard_map(ring_attention, mesh=mesh, in_specs=spec, out_specs=spec)
    return with_gradients(sharded), with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))


if __name__ == "__main__":
    with sf.count_collectives() as log:
        sharded, plain = run(sf.make_mesh((2, 3), ("data", "model")))
    torch.testing.assert_close(sf.device_get(sharded), plain, check_device=False)
    print(f"Equal to one device, after {len(log)} collectives.")
