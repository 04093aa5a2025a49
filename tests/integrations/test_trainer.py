"""`ShardedTrainer` against `Trainer` on one device."""

import ast
import hashlib
import inspect
import os
import shutil
import textwrap

import pytest

pytest.importorskip("trl")

import peft
import torch
import transformers
import trl
from harness import Ranks, assert_same, randn
from trained_models import assert_follows_one_device, collate, model_on, outcome, rows, trainer_on
from transformers import Trainer

import shardfn as sf
from shardfn import P
from shardfn.integrations.transformers import ShardedTrainer

PAIR = sf.make_mesh(2, "x")


@pytest.mark.slow
def test_training_with_accumulation_over_epochs_follows_one_device(mesh, tmp_path):
    def make(mesh):
        settings = {"gradient_accumulation_steps": 2, "max_steps": 4, "include_num_input_tokens_seen": "all"}
        return trainer_on(mesh, tmp_path, options={"train_dataset": rows(19)}, **settings)

    assert_follows_one_device(make, mesh)


@pytest.mark.slow
def test_lora_with_gradient_checkpointing_follows_one_device_and_resumes(tmp_path):
    def make(mesh, **settings):
        model = peft.get_peft_model(model_on(mesh), peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
        settings |= {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
        return trainer_on(mesh, tmp_path, model, **settings)

    expected = outcome(make(None))
    assert_same(outcome(make(PAIR, save_strategy="steps", save_steps=2)), expected, rtol=1e-4, atol=1e-4)
    resumed = outcome(make(PAIR), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_bfloat16_follows_one_device(tmp_path):
    ours, theirs = (trainer_on(on, tmp_path, bf16=True, max_steps=1) for on in (PAIR, None))
    assert_same(outcome(ours), outcome(theirs), rtol=0.02, atol=0.02)
    assert any("bfloat16" in collective.change for collective in ours.plan().collectives)


@pytest.mark.slow
def test_a_module_of_ones_own_trains_in_microbatches_on_a_stream_and_resumes(tmp_path):
    class Regression(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": randn(5, seed=at).float(), "labels": randn(7, seed=at).float()} for at in range(16))

    def make(mesh):
        torch.manual_seed(0)
        model, options = Regression(5, 7), {"train_dataset": Stream(), "data_collator": None}
        if mesh:
            sf.shard_module(model, {}, mesh)
            options["shard_options"] = {"microbatches": 2}
        settings = {"gradient_accumulation_steps": 2, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        return trainer_on(mesh, tmp_path / str(bool(mesh)), model, options=options, **settings)

    assert_follows_one_device(make, PAIR)
    resumed = make(PAIR)
    found = outcome(resumed, resume_from_checkpoint=str(tmp_path / "True/checkpoint-1"))
    assert_same(found, outcome(make(None)), rtol=1e-4, atol=1e-4)
    assert resumed.plan().microbatches == 2


def test_a_subclass_sees_the_logits_of_the_batch_as_it_was_collated(tmp_path):
    class LastToken(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return logits[:, -1].square().mean() + logits.mean()

    assert_follows_one_device(lambda mesh: trainer_on(mesh, tmp_path, base=LastToken, max_steps=1), PAIR)


def test_a_subclass_with_a_step_of_its_own_sees_the_logits(tmp_path):
    class Peeking(Trainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            with torch.no_grad():
                return model(**inputs).logits.square().mean(), None, None

    ours, theirs = (trainer_on(on, tmp_path, base=Peeking).evaluate(rows(4))["eval_loss"] for on in (PAIR, None))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_batch_sampler_of_ones_own_goes_on_in_its_order_when_it_is_resumed(tmp_path):
    trainer = trainer_on(PAIR, tmp_path)

    def second_epoch(skipped):
        batches = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(16)), 2, False)
        loader = trainer.accelerator.prepare(torch.utils.data.DataLoader(range(16), batch_sampler=batches))
        loader = trainer.get_resumed_dataloader(loader, skipped) if skipped else loader
        loader.set_epoch(1)
        return [batch.tolist() for batch in loader]

    assert second_epoch(2) == second_epoch(0)[2:]


@pytest.mark.parametrize("use_dora", [False, True])
def test_every_adapter_comes_back(tmp_path, use_dora):
    def make(seed):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, use_dora=use_dora)
        model = model_on(None)
        torch.manual_seed(seed)
        model = peft.get_peft_model(model, config)
        model.add_adapter("ref", config)
        return trainer_on(PAIR, tmp_path, sf.shard_module(model, {}, PAIR))

    saved, resumed = make(1), make(2)
    saved.save_model(str(tmp_path))
    resumed._load_from_checkpoint(str(tmp_path))
    assert_same(resumed.model.state_dict(), sf.device_get(saved.model.state_dict()))
    assert resumed.model.active_adapter == "default"


def test_a_scheduler_that_is_not_torchs_comes_back(tmp_path):
    saved, resumed = (trainer_on(PAIR, tmp_path) for _ in range(2))
    for trainer in (saved, resumed):
        trainer.create_optimizer()
        trainer.lr_scheduler = transformers.optimization.GreedyLR(trainer.optimizer)
    saved.lr_scheduler.step(3.0)
    saved._save_optimizer_and_scheduler(str(tmp_path))
    resumed._load_optimizer_and_scheduler(str(tmp_path))
    assert resumed.lr_scheduler.best == 3.0


@pytest.mark.slow
def test_a_run_resumes_only_with_the_weights_that_it_trained(tmp_path):
    def make(trained):
        model = model_on(PAIR).requires_grad_(False)
        model.model.layers[0].self_attn.get_submodule(trained).requires_grad_()
        options = {"train_dataset": rows(4)}
        return trainer_on(PAIR, tmp_path, model, options=options, max_steps=2, save_strategy="steps", save_steps=1)

    expected, folder = outcome(whole := make("q_proj")), str(tmp_path / "checkpoint-1")
    assert whole._reads_only_the_loss("training_step")
    assert_same(outcome(make("q_proj"), resume_from_checkpoint=folder), expected, rtol=1e-5, atol=1e-5)
    with pytest.raises(sf.ShardingError, match=r"state of .*q_proj.* has .*k_proj"):
        make("k_proj").train(folder)


def test_a_base_whose_saving_is_replaced_is_warned_of(tmp_path):
    class Exporting(Trainer):
        def save_model(self, *args, **kwargs): ...

    with pytest.warns(sf.ShardingWarning, match="Exporting.save_model is never called"):
        trainer_on(PAIR, tmp_path, base=Exporting)


def test_an_optimiser_that_was_made_first_steps_the_adapters_that_the_trainer_places(tmp_path):
    model = peft.get_peft_model(model_on(PAIR), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad])
    trainer_on(PAIR, tmp_path, model, options={"optimizers": (optimizer, None)})
    assert {*map(id, optimizer.param_groups[0]["params"])} == {id(p) for p in model.parameters() if p.requires_grad}


def test_predictions_and_metrics_are_those_of_one_device(tmp_path):
    def found(mesh):
        options = {"compute_metrics": lambda seen: {"rows": len(seen.predictions)}}
        trainer = trainer_on(mesh, tmp_path, options=options)
        predicted, metrics = trainer.predict(rows(7)), trainer.evaluate()
        return predicted.predictions, predicted.label_ids, metrics["eval_loss"], metrics["eval_rows"]

    assert_same(found(PAIR), found(None), rtol=1e-4, atol=1e-4)


def test_the_short_last_batch_of_a_stream_weighs_as_much_as_its_rows(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(5))

    ours, theirs = (trainer_on(on, tmp_path).evaluate(Stream())["eval_loss"] for on in (PAIR, None))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_rows_that_are_grouped_by_length_make_the_batches_of_one_device(tmp_path):
    def batches(mesh):
        data = [{"input_ids": ids} for ids in rows(44)]
        options = {"train_dataset": data, "data_collator": lambda found: [row["input_ids"].tolist() for row in found]}
        trainer = trainer_on(mesh, tmp_path, options=options, train_sampling_strategy="group_by_length")
        return list(trainer.get_train_dataloader()), list(trainer.get_eval_dataloader(data))

    assert batches(PAIR) == batches(None)


@pytest.mark.parametrize(
    ("kind", "auto", "options"),
    [
        ("bert", "AutoModelForSequenceClassification", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}),
        ("t5", "AutoModelForSeq2SeqLM", {"dropout_rate": 0, "decoder_start_token_id": 0, "d_ff": 8, "d_kv": 4}),
    ],
)
def test_padding_changes_no_prediction_of_other_kinds_of_model(tmp_path, kind, auto, options):
    def labelled(rows):
        batch = collate(rows)
        return batch | {"labels": batch["labels"][:, 0] % 2 if kind == "bert" else batch["labels"][:, 1:].clone()}

    def found(mesh):
        model = model_on(
            mesh, kind, getattr(transformers, auto), **options, **{"num_decoder_layers": 1} if kind == "t5" else {}
        )
        predicted = trainer_on(mesh, tmp_path, model, options={"data_collator": labelled}).predict(rows(8, longest=14))
        return predicted.predictions, predicted.metrics["test_loss"]

    assert_same(found(PAIR), found(None), rtol=1e-4, atol=1e-4)


def test_varied_lengths_make_few_traces_and_a_fixed_length_is_not_padded(tmp_path, traces):
    mesh, data = PAIR, sorted(rows(32, longest=20), key=len)
    settings = {"max_steps": 8, "train_sampling_strategy": "sequential"}
    trainer_on(mesh, tmp_path, options={"train_dataset": data}, **settings).train()
    assert len(traces) == 3  # the first batch's own length, 16 and 32
    fixed = trainer_on(mesh, tmp_path, options={"train_dataset": [torch.arange(3, 22)] * 8, "in_specs": P(None, "x")})
    plan = fixed.plan()
    assert fixed.replicas == 1 and any(",19" in collective.change for collective in plan.collectives)
    assert all(weight.grad is None for weight in fixed.model.parameters())


@pytest.mark.slow
def test_a_run_with_dropout_that_was_cut_off_in_a_save_resumes_on_another_mesh(tmp_path):
    def make(mesh):
        model = model_on(mesh, attention_dropout=0.3)
        return trainer_on(mesh, tmp_path, model, save_strategy="steps", save_steps=1)

    expected = outcome(make(PAIR))
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3").state_dict(), expected[1])
    shutil.rmtree(tmp_path / "checkpoint-3")
    (tmp_path / "checkpoint-2" / "trainer_state.json").unlink()
    assert_same(outcome(make(sf.make_mesh(4, "z")), resume_from_checkpoint=True), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_plain_trainers_checkpoint_resumes_and_the_best_model_comes_back(tmp_path):
    settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True}
    expected = outcome(trainer_on(None, tmp_path, **settings))
    trainer = trainer_on(PAIR, tmp_path, **settings)
    assert_same(outcome(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected, rtol=1e-4, atol=1e-4)
    assert trainer.state.best_global_step != 3


@pytest.mark.slow
def test_ranks_follow_one_device_under_fsdp_and_tensor_parallelism(tmp_path):
    def run():
        rank = torch.distributed.get_rank()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        mesh = sf.make_mesh((2, 2), ("x", "y"))
        with pytest.raises(sf.ShardingError, match="ShardedTrainer"):
            trainer_on(None, tmp_path, model_on(mesh)).train()
        with pytest.raises(sf.ShardingError, match="ShardedTrainer"):
            trainer_on(None, tmp_path, model_on(mesh)).evaluate()
        trainer = trainer_on(mesh, tmp_path, save_strategy="steps", save_steps=2)
        return outcome(trainer), trainer.predict(rows(7)).predictions, trainer.state.total_flos

    pool = Ranks(4)
    try:
        found = pool(run)
    finally:
        pool.close()
    plain = trainer_on(None, tmp_path)
    expected = outcome(plain), plain.predict(rows(7)).predictions, plain.state.total_flos
    assert_same(found, [expected] * 4, rtol=1e-4, atol=1e-4)
    resumed = outcome(trainer_on(sf.make_mesh(4, "z"), tmp_path), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(resumed, expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "value"),
    [("deepspeed", "zero.json"), ("fsdp", True), ("torch_compile", True), ("optim", "lomo"), ("use_vllm", True)],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(mesh, tmp_path, name, value):
    setattr(args := transformers.TrainingArguments(str(tmp_path), use_cpu=True), name, value)
    with pytest.raises(sf.ShardingError, match=f"can't honour {name}="):
        ShardedTrainer(model_on(mesh), args)


def test_a_model_that_is_not_sharded_and_a_wrong_spec_are_refused(mesh):
    with pytest.raises(sf.ShardingError, match="takes a model from shard_module"):
        ShardedTrainer(model_on(None))
    with pytest.raises(sf.ShardingError, match="'data'"):
        ShardedTrainer(model_on(mesh), in_specs={"input_ids": P("data")})


READ_AS = {
    "GRPOTrainer._calculate_rewards": "80bdd95583ee",
    "GRPOTrainer._load_optimizer_and_scheduler": "ccb3d1d82fc6",
    "Trainer._load_best_model": "53142f8c5a06",
    "Trainer._load_from_checkpoint": "2d97171109c4",
    "Trainer._load_optimizer_and_scheduler": "e3ebb62d4264",
    "Trainer._load_rng_state": "1c786b68af9d",
    "Trainer._save": "ffe8e7ab1347",
    "Trainer._save_optimizer_and_scheduler": "415e1fb8d6de",
    "Trainer.save_model": "4086059bd6cc",
    "add_fused_lm_head": "7c2be65df746",
}
"""The library code that is replaced or relied on, as it was when it was last read beside ours."""


def digest(function):
    """Of its code, whatever its comments, docstring and layout."""
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    words = [
        str(getattr(getattr(node, field), "__name__", getattr(node, field)))
        for statement in tree.body[bool(ast.get_docstring(tree)) :]
        for node in ast.walk(statement)
        for field in ("__class__", "id", "attr", "arg", "value")
        if isinstance(getattr(node, field, None), str | int | float | type)
    ]
    return hashlib.sha256(" ".join([*inspect.signature(function).parameters, *words]).encode()).hexdigest()[:12]


def test_the_private_code_that_is_overridden_is_as_it_was():
    private = [name for name in vars(ShardedTrainer) if name.startswith("_") and not name.startswith("__")]
    owners = (Trainer, trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer)
    functions = [
        vars(owner)[name] for owner in owners for name in (*private, "_save", "save_model") if name in vars(owner)
    ]
    found = {function.__qualname__: digest(function) for function in (*functions, trl.trainer.utils.add_fused_lm_head)}
    assert found == READ_AS, "Read what has changed, bring ShardedTrainer in line, and then note the new digests."
