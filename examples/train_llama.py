"""Train a small Llama on the text of Python's documentation with FSDP x TP, beside the same run on one device.

python examples/train_llama.py                        # 8 devices in one process
torchrun --nproc-per-node 8 examples/train_llama.py   # 8 ranks
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import llama
import torch
from rich.console import Console
from rich.progress import track

import shardfn as sf
from shardfn import P

CONFIG, BATCH, SEQUENCE = llama.Config(), 8, 64
TEXT = torch.tensor(list("\n".join(topics[name] for name in sorted(topics)).encode()))


def batch(number):
    """The same on every rank, and after a restart."""
    starts = torch.randint(len(TEXT) - SEQUENCE, (BATCH, 1), generator=torch.Generator().manual_seed(number))
    window = TEXT[starts + torch.arange(SEQUENCE + 1)]
    return window[:, :-1].contiguous(), window[:, 1:].contiguous()


def initial_state():
    params = llama.init(CONFIG)
    mean, square = (llama.map_params(torch.zeros_like, params) for _ in range(2))
    return {"params": params, "mean": mean, "square": square, "step": torch.tensor(0)}


def train_step(state, tokens, targets):
    """One step of Adam, written for one device."""
    grads, loss = torch.func.grad_and_value(llama.loss)(state["params"], tokens, targets, CONFIG)
    step = state["step"] + 1
    mean = llama.map_params(lambda m, g: 0.9 * m + 0.1 * g, state["mean"], grads)
    square = llama.map_params(lambda s, g: 0.99 * s + 0.01 * g * g, state["square"], grads)
    rate = 3e-3 * (1 - 0.99**step).sqrt() / (1 - 0.9**step)
    params = llama.map_params(lambda p, m, s: p - rate * m / (s.sqrt() + 1e-6), state["params"], mean, square)
    return {"params": params, "mean": mean, "square": square, "step": step}, loss


def sharded_step(mesh):
    """`train_step` on the mesh, and the specs of its state."""
    weights = llama.param_specs(CONFIG, fsdp="data", tp="model")
    specs = {"params": weights, "mean": weights, "square": weights, "step": P()}
    return sf.shard(train_step, mesh=mesh, in_specs=(specs, P("data"), P("data")), out_specs=(specs, P())), specs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from if it exists")
    parser.add_argument("--every", type=int, default=5, help="steps between reports, and between checkpoints")
    parser.add_argument("--device", help="cpu, cuda or npu (default: the machine's accelerator, else cpu)")
    options = parser.parse_args()

    devices = 8 if sf.process_count() == 1 else sf.process_count()
    data = math.gcd(devices, 2)
    shape = (
        (1, 1) if torch.distributed.is_torchelastic_launched() and sf.process_count() == 1 else (data, devices // data)
    )
    mesh = sf.make_mesh(shape, ("data", "model"), device_type=options.device)
    console = Console(quiet=sf.process_index() > 0, highlight=False)

    step, specs = sharded_step(mesh)
    with mesh:
        state = sf.device_put(initial_state(), specs)
    if options.checkpoint and options.checkpoint.exists():
        state = sf.load(options.checkpoint, state)
        console.print(f"resumed at step {int(state['step'])}")
    console.print(step.plan(state, *batch(0)))

    reference = sf.device_get(state)
    for number in track(range(int(state["step"]), options.steps), "training", console=console):
        state, loss = step(state, *batch(number))
        if sf.process_index() == 0:
            reference, expected = train_step(reference, *(part.to(loss.device) for part in batch(number)))
        if (number + 1) % options.every == 0 or number in (0, options.steps - 1):
            if options.checkpoint:
                sf.save(state, options.checkpoint)
            value = loss.item()
            if sf.process_index() == 0:
                console.print(f"step {number + 1:3}  loss {value:.4f}  one device {expected.item():.4f}")
                if not math.isclose(value, expected.item(), rel_tol=1e-2):
                    raise SystemExit("the sharded run has left the one-device run")


if __name__ == "__main__":
    main()
