"""Greedy generation from an unedited SmolLM2 on 2 devices, which divide neither its 9 heads nor its 3 KV heads.

    python examples/generate_smollm.py
    torchrun --nproc-per-node 2 examples/generate_smollm.py

It fails if the tokens differ from those of one device.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardfn as sf
from shardfn import P

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = {
    "*.[qkv]_proj.weight": P("model"),
    "*.o_proj.weight": P(None, "model"),
    "*.gate_proj.weight": P("model"),
    "*.up_proj.weight": P("model"),
    "*.down_proj.weight": P(None, "model"),
    "lm_head.weight": P("model"),
}


def main():
    mesh = sf.make_mesh((2,), ("model",))
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(mesh.device_type)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    expected = model.generate(**prompt, max_new_tokens=32, do_sample=False)

    sf.shard_module(model, RULES, mesh)
    tokens = sf.device_get(model.generate(**prompt, max_new_tokens=32, do_sample=False))

    if not torch.equal(tokens, expected):
        raise SystemExit(f"The tokens differ from one device's:\n{tokens}\n{expected}")
    if sf.process_index() == 0:
        new = tokens[0, prompt["input_ids"].shape[1] :]
        print(f"{tokenizer.decode(new)}\n\nThe same {len(new)} tokens on {mesh} as on one device.")


if __name__ == "__main__":
    main()
