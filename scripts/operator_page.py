"""Write docs/operators.md from the table of rules.

With --measure it first runs PyTorch's OpInfo samples on sharded tensors, forward and backward, eagerly and in `shard`,
to see which are gathered for want of a rule. Without it, that section of the page is kept.
"""

import argparse
import collections
import contextlib
import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import shardfn as sf
from shardfn._dtensor_core.rules.ops import ordering
from shardfn._dtensor_core.rules.rule import DECOMPOSITIONS, RULES
from shardfn._dtensor_core.tensor import dispatch

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
GATHERED = "## Gathered for want of a rule"
SAMPLES = 8

FAMILIES = {
    "pointwise": "Any dim splits. Also every op that torch tags pointwise, and its `_foreach_` form.",
    "views": "Dims keep their split, merged ones too.",
    "slices": "On a split dim, only the entries that change owner are sent. One entry is left as a pending sum.",
    "padding": "As for slices. In `shard`, a pad and the convolution, pool or slices after it share one exchange. "
    "`F.pad` in circular mode runs as `shardfn::circular_pad`.",
    "reductions": "A sum stays pending. Any other reduction over a split dim all-reduces its result.",
    "ordering": "`cumsum` along a split dim sends one total for each block, and `topk` each block's `k` best if the "
    "dim has at least `16 * k` entries; among equal values it may then pick other indices than one device. An FFT "
    "moves the split to another dim, if need be between the dims that it transforms. For the other ops the dim that is "
    "scanned or sorted is whole.",
    "indexing": "A table stays split: a lookup leaves a pending sum, and an update is local. Updates that "
    "are added or reduced may split too, and then one table for each device is combined.",
    "norms": "A split normalised dim costs an all-reduce of two numbers a row.",
    "losses": "Batch and classes split. A mean divides by the global count.",
    "chunked_loss": "`linear_cross_entropy` with options. The rows split, and the vocabulary is whole.",
    "linalg": "Products split any dim. Factorisations split the batch, and solvers also the right-hand sides.",
    "layers": "An LSTM on a CPU splits its batch. Its backward pass runs the forward kernel again.",
    "attention": "Batch, heads and queries split. [Long causal attention](experts.md) splits its keys too.",
    "convolution": "Batch, groups and channels split. Spatial dims exchange halos.",
    "pooling": "Batch and channels split. Max and average pools exchange halos. Adaptive averages and nearest "
    "upsampling split a spatial dim whose sizes divide.",
    "factories": "Each device makes its own block. `arange`, `linspace` and `logspace` are made whole, then cut.",
}

INTRODUCTION = """\
# Operators

Every torch op works on sharded tensors, with [a few differences](tensors.md#differences-from-plain-torch). This page
says how each can be split. Where gathering costs less, as for small operands, they are gathered instead.
`python scripts/operator_page.py` writes the page from the table of rules.

An op is resolved by the first of these that applies:

1. A rule: [yours](rules.md), then ours. It serves the op's in-place and `out=` forms too.
2. A definition by other ops: ours, then torch's. That covers `matmul`, `linear`, `einsum`, batch, group and RMS norm,
   `logsumexp` and most of `torch.nn.functional`.
3. Gathering the operands and running the op whole on every device, with one `ShardingWarning` for each op.

`embedding_bag` and the packing and padding of sequences run as lookups and scatters, so a table stays split. With
`sparse=True` or `scale_grad_by_freq=True`, `embedding_bag` gathers its table and warns.

`nn.TransformerEncoder` in eval mode with a padding mask makes nested tensors on one device, which leaves zeros at the
padded positions. On sharded tensors it keeps the batch padded, and writes the same zeros.

In `shard`, torch's checks of values (`torch._check_tensor_all`, the argument checks of `torch.distributions`) are part
of the plan. One that fails raises a `RuntimeError` that names its line. `Wishart`, `Geometric` and the sampler of
`VonMises` branch on values, so they run op by op, with a warning.

The tables leave out random ops and the fused kernels of CUDA and Ascend devices.
"""


def _names(table, chosen):
    return ", ".join(sorted(f"`{name.removeprefix('aten::')}`" for name, fn in table.items() if chosen(fn)))


def from_the_table():
    def family(fn):
        return fn.__module__.rpartition(".")[2] if fn is not ordering.needs_every_value else None

    lines = [INTRODUCTION, "## Rules", "", "| Family | How it splits | Ops |", "| --- | --- | --- |"]
    for name, how in FAMILIES.items():
        lines.append(f"| {name} | {how} | {_names(RULES, lambda fn, name=name: family(fn) == name)} |")
    lines += [
        "",
        "## Defined by other ops",
        "",
        _names(DECOMPOSITIONS, lambda fn: family(fn) in (*FAMILIES, "sparse")) + ".",
    ]
    lines += ["", "## Gathered by design", ""]
    lines += ["What these return, or whether they raise, depends on every value. They gather without a warning:", ""]
    lines += [_names(RULES, lambda fn: fn is ordering.needs_every_value) + ".", "", ""]
    return "\n".join(lines)


def _run(info, sample, mesh, traced):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    specs = tuple(sf.P(*[("x", "y")] * tensor.ndim) if tensor.ndim < 2 else sf.P("x", "y") for tensor in tensors)

    def fn(*tensors):
        rest = iter(tensors)
        first, args, kwargs = tree_unflatten([next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves], tree)
        return info(first, *args, **kwargs)

    with mesh:
        result = sf.shard(fn, in_specs=specs)(*tensors) if traced else fn(*sf.device_put(tuple(tensors), specs))
    outputs = [out for out in tree_leaves(result) if getattr(out, "requires_grad", False)]
    torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])


def measured():
    from torch.testing._internal.common_methods_invocations import op_db

    mesh, gathered, ran = sf.make_mesh((2, 2), ("x", "y")), collections.defaultdict(set), set()
    for info in op_db:
        dtypes = [d for d in (torch.float64, torch.float32, torch.int64, torch.bool) if info.supports_dtype(d, "cpu")]
        for dtype in dtypes[:1]:
            differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
            dispatch.warned.clear()
            for sample, traced in itertools.product(samples[:: -(-len(samples) // SAMPLES) or 1], (False, True)):
                with contextlib.suppress(Exception):  # some samples fail on one device too
                    _run(info, sample, mesh, traced)
                    ran.add(info.full_name)
            if dispatch.warned:
                gathered[info.full_name] |= dispatch.warned
    lines = [GATHERED, ""]
    lines += [
        f"Of the {len(ran)} entries of PyTorch's OpInfo suite that run on a CPU, {len(gathered)} reach the warning,"
    ]
    lines += ["forward or backward, eagerly or in `shard` (`python scripts/operator_page.py --measure`).", ""]
    lines += ["| Entry | Ops gathered |", "| --- | --- |"]
    lines += [f"| `{name}` | {', '.join(f'`{op}`' for op in sorted(ops))} |" for name, ops in sorted(gathered.items())]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    warnings.simplefilter("ignore")
    gathered = measured() if parser.parse_args().measure else GATHERED + PAGE.read_text().partition(GATHERED)[2]
    PAGE.write_text(from_the_table() + gathered)


if __name__ == "__main__":
    sys.exit(main())
