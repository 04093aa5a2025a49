"""TRL's trainers with `ShardedTrainer` mixed in, against themselves on one device."""

import pytest

pytest.importorskip("trl")

import peft
import torch
import trl
from datasets import Dataset
from harness import assert_same
from trained_models import arguments, assert_follows_one_device, mixed, model_on, outcome, texts, tokenizer

import shardfn as sf

PAIR = sf.make_mesh(2, "x")


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])


@pytest.mark.parametrize(
    "settings",
    [{"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, slow({"packing": True, "max_length": 24})],
    ids=["lora", "packed"],
)
def test_sft_follows_one_device(tmp_path, settings):
    def make(mesh):
        data = Dataset.from_dict({"prompt": texts(32), "completion": texts(33)[1:]})
        args = arguments(mesh, tmp_path, trl.SFTConfig, max_steps=2, pad_to_multiple_of=16, **settings)
        adapter = None if "packing" in settings else lora()
        options = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": adapter}
        return mixed(mesh, trl.SFTTrainer)(model_on(mesh), args, **options)

    assert_follows_one_device(make, PAIR)


@pytest.mark.parametrize("reference", ["plain", slow("adapter off"), slow("precomputed")])
def test_dpo_follows_one_device_without_a_trace_for_each_step(tmp_path, reference, traces):
    def make(mesh):
        folder = tmp_path / str(bool(mesh))
        Dataset.from_dict({"prompt": texts(8), "chosen": texts(9)[1:], "rejected": texts(10)[2:]}).save_to_disk(folder)
        settings = {"precompute_ref_log_probs": reference == "precomputed", "use_weighting": True, "max_steps": 4}
        settings |= {"gradient_checkpointing": True, "pad_to_multiple_of": 32}
        options = {
            "plain": {"ref_model": model_on(None, initializer_range=0.2)},
            "adapter off": {"peft_config": lora()},
            "precomputed": {"ref_model": model_on(mesh, initializer_range=0.2)},
        }[reference]
        options |= {"train_dataset": Dataset.load_from_disk(folder), "processing_class": tokenizer()}
        args = arguments(mesh, tmp_path, trl.DPOConfig, **settings)
        return mixed(mesh, trl.DPOTrainer)(model_on(mesh), args=args, **options)

    assert_follows_one_device(make, PAIR)
    assert len(traces) <= 3  # TRL changes the model once, when it first turns checkpointing off and on


def grpo(mesh, folder, **settings):
    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    settings = {"num_generations": 2, "max_completion_length": 3, "max_steps": 2, "temperature": 0.7} | settings
    args = arguments(mesh, folder, trl.GRPOConfig, **settings)
    data = Dataset.from_dict({"prompt": texts(16)})
    model = model_on(mesh, "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)  # it needs its positions
    return mixed(mesh, trl.GRPOTrainer)(model, reward, args, data, processing_class=tokenizer())


def test_a_generation_batch_that_is_resized_is_warned_of(tmp_path):
    with pytest.warns(sf.ShardingWarning, match="generation_batch_size becomes 16"):
        grpo(PAIR, tmp_path, generation_batch_size=8)


@pytest.mark.slow
def test_grpo_follows_one_device(tmp_path):
    """Completions are sampled, and rewards differ within the whole batch."""

    def make(mesh):
        trainer = grpo(mesh, tmp_path, gradient_accumulation_steps=2)
        trainer.reward_funcs = [lambda prompts, **_: [float(at % 3) for at in range(len(prompts))]]
        return trainer

    assert_follows_one_device(make, PAIR)


@pytest.mark.slow
def test_grpo_samples_alike_on_every_mesh(mesh, tmp_path):
    found, expected = (outcome(grpo(on, tmp_path, max_steps=1)) for on in (mesh, sf.make_mesh(1, "x")))
    assert_same(found, expected, rtol=1e-4, atol=1e-4)
    assert not torch.equal(found[1]["lm_head.weight"], model_on(None, "gpt2").lm_head.weight)
