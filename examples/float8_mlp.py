"""A tensor-parallel MLP in float8, with tensor-wise scales. It is written for one device, as ever.

The planner makes each scale's maximum global, and gathers the activations after the cast, at one byte each.
"""

import torch
import torch.nn.functional as F

import shardfn as sf
from shardfn import P

FLOAT8 = torch.float8_e4m3fn


def quantize(x):
    scale = x.abs().amax().float().clamp(min=1e-12) / torch.finfo(FLOAT8).max
    return (x / scale).to(FLOAT8), scale


def linear(x, weight):
    (x, x_scale), (weight, weight_scale) = quantize(x), quantize(weight)
    return torch._scaled_mm(x, weight.T, x_scale, weight_scale, out_dtype=torch.float32)


def mlp(x, up, down):
    return linear(F.gelu(linear(x, up)), down)


def sharded_mlp(mesh):
    """Tokens are split between the layers, and hidden units within them."""
    return sf.shard(mlp, mesh=mesh, in_specs=(P("model"), P("model"), P(None, "model")), out_specs=P("model"))


def inputs(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, up, down = (torch.randn(shape, generator=generator) for shape in ((192, 256), (1536, 256), (256, 1536)))
    return x.to(device), (up / 16).to(device), (down / 40).to(device)


if __name__ == "__main__":
    mesh = sf.make_mesh(sf.process_count() if sf.process_count() > 1 else 4, "model")
    fn, args = sharded_mlp(mesh), inputs(mesh.device_type)
    plan, error = fn.plan(*args), (fn(*args).full_tensor() - mlp(*args)).abs().max()
    if sf.process_index() == 0:
        print(plan, f"Largest difference from one device: {error:.1e}", sep="\n")
