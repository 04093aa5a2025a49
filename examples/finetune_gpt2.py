"""Fine-tune distilgpt2 with AdamW on a 2x2 mesh, save, and resume on another mesh, beside a one-device run.

    python examples/finetune_gpt2.py reference run/                    # plain PyTorch: all the steps
    python examples/finetune_gpt2.py start run/                        # the first half on 2x2 devices, then save
    torchrun --nproc-per-node 3 examples/finetune_gpt2.py resume run/  # the second half on 3 ranks

`start` and `resume` fail if they leave the reference's loss curve.
"""

import argparse
import codecs
import contextlib
import io
import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardfn as sf
from shardfn import P

TOLERANCE = 1e-3

# FSDP over "data" and tensor parallelism over "model". GPT-2 keeps its matrices as (inputs, outputs).
RULES = {
    "*.c_attn.weight": P("data", "model"),
    "*.c_fc.weight": P("data", "model"),
    "*.c_proj.weight": P("model", "data"),
    "*.wte.weight": P("model", "data"),
}


def batches(folder, steps):
    """Lines of the Zen of Python, padded to one length."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    lines = codecs.decode(this.s, "rot13").splitlines()[2:]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    for step in range(steps):
        text = [lines[(4 * step + at) % len(lines)] for at in range(4)]
        batch = tokenizer(text, padding="max_length", truncation=True, max_length=16, return_tensors="pt")
        yield {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stage", choices=["reference", "start", "resume"])
    parser.add_argument("run", type=Path, help="a folder for the checkpoint and the reference's losses")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    patterns = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
    folder = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=patterns)

    def loss_of(batch):
        return model(**batch, use_cache=False).loss

    if args.stage == "reference":
        model, forward = AutoModelForCausalLM.from_pretrained(folder), loss_of
    else:
        mesh = sf.make_mesh((2, 2) if args.stage == "start" else (sf.process_count(), 1), ("data", "model"))
        with torch.device("meta"):  # no rank ever holds the whole model
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        sf.shard_module(model, RULES, mesh)
        forward = sf.shard(loss_of, mesh=mesh, in_specs=(P("data"),), fullgraph=True)
    model.eval()  # sharded dropout draws the same masks on every mesh, but not those of plain PyTorch
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
    if args.stage == "start":
        sf.load(folder, model)
    elif args.stage == "resume":
        state = sf.load(args.run / "checkpoint", state)

    curve = args.run / "reference.json"
    reference = json.loads(curve.read_text()) if args.stage != "reference" and curve.exists() else None
    losses, last = [], args.steps // 2 if args.stage == "start" else args.steps
    for step, batch in list(enumerate(batches(folder, last)))[state["step"] :]:
        optimizer.zero_grad()
        (loss := forward(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if sf.process_index() == 0:
            print(f"step {step}: loss {losses[-1]:.6f}" + (f", one device {reference[step]:.6f}" if reference else ""))
        if reference and abs(losses[-1] - reference[step]) > TOLERANCE:
            raise SystemExit(f"The loss has left the reference by more than {TOLERANCE}.")

    if args.stage == "reference":
        args.run.mkdir(parents=True, exist_ok=True)
        curve.write_text(json.dumps(losses))
    elif args.stage == "start":
        sf.save(state | {"step": last}, args.run / "checkpoint")


if __name__ == "__main__":
    main()
