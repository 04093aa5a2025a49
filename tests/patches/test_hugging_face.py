"""Unedited `transformers` models, tiny and random, against the same models on one device."""

import contextlib
import copy

import pytest
import torch
from harness import Ranks, assert_same, mesh_2x3, randn
from torch.func import functional_call, grad_and_value

import shardfn as sf
from shardfn import P

transformers = pytest.importorskip("transformers")

VOCABULARY = 53
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SIZES = {"hidden_size": 24, "intermediate_size": 38, "num_hidden_layers": 1, "num_attention_heads": 4}
MEGATRON = {
    "*.[qkv]_proj.weight": P("y"),
    "*.o_proj.weight": P(None, "y"),
    "*.gate_proj.weight": P("y"),
    "*.up_proj.weight": P("y"),
    "*.down_proj.weight": P(None, "y"),
}


def llama(**options):
    options = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "tie_word_embeddings": True} | options
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**options))


def gpt2():
    sizes = {"n_embd": 24, "n_layer": 1, "n_head": 4, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=16, **SIZES)
    return transformers.BertForMaskedLM(config)


def t5():
    sizes = {"d_model": 24, "d_kv": 6, "d_ff": 38, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))


def vit():
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=7, **SIZES)
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=5, hidden_sizes=[8, 12], depths=[1, 1], num_labels=7)
    return transformers.ResNetForImageClassification(config).train()


def text(pad_left=False):
    ids = torch.randint(1, VOCABULARY, (5, 7), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(7) < torch.tensor([7, 3, 5, 7, 2])[:, None]).long()
    mask = mask.flip(1) if pad_left else mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": randn(5, 3, 12, 12, dtype=torch.float32), "labels": torch.tensor([0, 6, -100, 2, 2])}


FAMILIES = [(llama, text), (gpt2, text), (bert, text), (t5, text), (vit, images), (resnet, images)]
families = pytest.mark.parametrize(("build", "batch"), FAMILIES, ids=[build.__name__ for build, _ in FAMILIES])


def everything_split(model):
    """Matrices over both axes, one way round and the other in turn, and vectors over one."""
    turns = (P("y", "x"), P("x", "y"))
    return {name: turns[at % 2] if p.ndim > 1 else P("y") for at, (name, p) in enumerate(model.named_parameters())}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def twins(build):
    plain = build()
    plain.train(build is resnet)  # batch statistics, but no dropout: its stream is not plain torch's
    return plain, copy.deepcopy(plain)


@families
def test_loss_logits_gradients_and_buffers_match_one_device(mesh, driver, build, batch):
    plain, model = twins(build)
    expected = plain(**batch())
    expected.loss.backward()

    sf.shard_module(model, everything_split(model))
    run = sf.shard(model, fullgraph=True) if driver == "shard" else model
    output = run(**sf.device_put(batch(), P("x")))
    output.loss.backward()

    assert_same((output.loss, output.logits), (expected.loss, expected.logits), **CLOSE)
    assert_same(gradients(model), gradients(plain), **CLOSE)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()), **CLOSE)
    assert all(p.grad.spec == p.spec for p in model.parameters())


@pytest.mark.parametrize("build", [llama, gpt2, bert, t5])
@pytest.mark.slow
def test_a_pure_step_through_functional_call_matches_one_device(mesh, build):
    model = build().eval()
    params = {name: p.detach() for name, p in model.named_parameters()}
    specs = sf.match_specs(model, everything_split(model))
    model(**text()).loss.backward()

    step = grad_and_value(lambda params, batch: functional_call(model, params, (), batch).loss)
    grads, loss = sf.shard(step, in_specs=(specs, P("x")), out_specs=(specs, P()), fullgraph=True)(params, text())

    assert_same((grads, loss), (gradients(model), model(**text()).loss), **CLOSE)


def test_training_with_dropout_is_the_same_on_every_mesh(driver):
    def loss_on(mesh):
        torch.manual_seed(0)
        model = gpt2().train()
        sf.shard_module(model, everything_split(model), mesh)
        run = sf.shard(model, mesh=mesh, fullgraph=True) if driver == "shard" else model
        loss = run(**sf.device_put(text(), sf.NamedSharding(mesh, P("x")))).loss
        loss.backward()
        return sf.device_get((loss, gradients(model)))

    assert_same(loss_on(mesh_2x3()), loss_on(sf.make_mesh((1, 1), ("x", "y"))), **CLOSE)


@pytest.mark.parametrize(
    ("build", "options"),
    [(llama, {}), (llama, {"cache_implementation": "static"}), (gpt2, {"num_beams": 2}), (t5, {})],
    ids=["llama", "static-cache", "beams", "t5"],
)
@pytest.mark.parametrize("spec", [None, P("x")], ids=["plain-prompt", "split-prompt"])
def test_generate_gives_the_same_tokens(mesh, build, options, spec):
    plain, model = twins(build)
    prompt = {name: item for name, item in text(pad_left=True).items() if name != "labels"}
    options = options | {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}

    sf.shard_module(model, everything_split(model))

    assert_same(model.generate(**sf.device_put(prompt, spec), **options), plain.generate(**prompt, **options))


SAMPLING = {"max_new_tokens": 6, "do_sample": True, "top_p": 0.9, "temperature": 2.0, "pad_token_id": 0}


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"num_return_sequences": 2}, {"guidance_scale": 2}], ids=str)
def test_generate_samples_what_one_device_does(mesh, options):
    plain, model = twins(llama)
    sf.shard_module(model, everything_split(model))

    def sampled(model):
        torch.manual_seed(3)
        result = model.generate(text()["input_ids"], return_dict_in_generate=True, **SAMPLING, **options)
        return result.sequences, torch.rand(2)

    tokens, next_draw = sampled(model)

    assert tokens.sharding == sf.NamedSharding(mesh, P())
    assert_same((tokens, next_draw), sampled(plain))


@pytest.mark.parametrize("drafts", ["prompt lookup", "plain assistant", "sharded assistant"])
def test_assisted_generation_samples_what_one_device_does(mesh, drafts):
    (plain, model), (assistant, twin) = twins(llama), twins(lambda: llama(intermediate_size=10))
    for sharded in (model, twin) if drafts == "sharded assistant" else (model,):
        sf.shard_module(sharded, everything_split(sharded))

    def two_turns(model, assistant):
        options = {"prompt_lookup_num_tokens": 2} if drafts == "prompt lookup" else {"assistant_model": assistant}
        torch.manual_seed(3)
        first = model.generate(text()["input_ids"][:1].repeat(1, 2), **SAMPLING, **options)
        return model.generate(first, **SAMPLING, **options)

    assert_same(two_turns(model, twin), two_turns(plain, assistant))


def test_a_generation_that_fails_leaves_no_hook(mesh):
    model = llama()
    sf.shard_module(model, everything_split(model))
    with pytest.raises(ValueError, match="no_such_option"):
        model.generate(text()["input_ids"], no_such_option=1)
    assert not model._forward_hooks


@pytest.mark.parametrize("second_seed", [3, 4], ids=["seeded-alike", "seeded-apart"])
@pytest.mark.slow
def test_ranks_sample_the_first_ranks_tokens(second_seed):
    def run():
        torch.manual_seed(0)
        plain, ids = llama().eval(), text()["input_ids"]
        model = sf.shard_module(copy.deepcopy(plain), MEGATRON, sf.make_mesh(2, "y"))
        torch.manual_seed(3)
        expected, after = [plain.generate(ids, **SAMPLING) for _ in range(2)], torch.get_rng_state()
        seed = second_seed if torch.distributed.get_rank() else 3
        before = torch.manual_seed(seed).get_state()

        assert_same([model.generate(ids, **SAMPLING) for _ in range(2)], expected)
        assert torch.equal(torch.get_rng_state(), after if seed == 3 else before)

    with contextlib.closing(Ranks(2)) as ranks:
        ranks(run)


@pytest.mark.slow
def test_nine_heads_and_three_kv_heads_generate_on_two_ranks():
    def run():
        plain = llama(hidden_size=36, num_attention_heads=9, num_key_value_heads=3).eval()
        model = sf.shard_module(copy.deepcopy(plain), MEGATRON, sf.make_mesh(2, "y"))
        ids, options = text()["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        assert_same(model.generate(ids, **options), plain.generate(ids, **options))

    with contextlib.closing(Ranks(2)) as ranks:
        ranks(run)


@pytest.mark.parametrize(("ways", "kv_heads", "out_specs"), [(2, 8, None), (4, 4, P())])
def test_megatron_llama_sends_two_all_reduces_a_layer(ways, kv_heads, out_specs):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 8, "num_key_value_heads": kv_heads}
    plain = llama(num_hidden_layers=6, vocab_size=4000, **sizes).eval()
    mesh, ids = sf.make_mesh(ways, "y"), torch.randint(VOCABULARY, (2, 32))
    model = sf.shard_module(copy.deepcopy(plain), MEGATRON, mesh)
    forward = sf.shard(lambda ids: model(ids).logits, mesh=mesh, out_specs=out_specs, fullgraph=True)

    with torch.no_grad(), sf.count_collectives() as log:
        logits = forward(ids)

    all_reduce = 2 * (ids.numel() * 256 * 4) * (ways - 1) / ways
    assert log.bytes_sent <= 12 * all_reduce
    assert_same(logits, plain(ids).logits.detach(), **CLOSE)
