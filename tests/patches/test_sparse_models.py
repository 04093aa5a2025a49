"""Unedited mixtures of experts from `transformers`, and their caches, against the same models on one device."""

import copy
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from harness import assert_same

import shardfn as sf
from shardfn import P
from shardfn.nn import transformers_support

transformers = pytest.importorskip("transformers")

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}


def model_of(name, **options):
    kind = getattr(transformers, f"{name}ForCausalLM")
    options |= {"num_key_value_heads": 2, "intermediate_size": 8, "initializer_range": 0.3}
    model = kind(kind.config_class(num_local_experts=6, num_experts_per_tok=2, **SIZES, **options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def loss_and_gradients(model, run, ids):
    loss = run(input_ids=ids, labels=ids, output_router_logits=True).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
@pytest.mark.slow
def test_rows_travel_and_the_loss_with_the_routers_is_that_of_one_device(name, driver, mesh):
    plain, ids = model_of(name), torch.randint(32, (6, 4))
    model = copy.deepcopy(plain)
    sf.shard_module(model, sf.default_specs(model, fsdp=("x", "y"), ep="y"))
    run = sf.shard(model, fullgraph=True) if driver == "shard" else model
    with sf.count_collectives() as log:
        found = loss_and_gradients(model, run, sf.device_put(ids, P(("x", "y"))))
    assert [c.axes for c in log if c.kind == "ragged_all_to_all"] == [("y",)] * 4
    assert_same(found, loss_and_gradients(plain, plain, ids), **CLOSE)


def test_a_plain_model_with_the_same_config_runs_as_before(mesh):
    plain, ids = model_of("Mixtral"), torch.randint(32, (6, 4))
    before = plain(ids).logits
    sf.shard_module(type(plain)(plain.config), {"*.experts.*": P("y")})
    assert torch.equal(plain(ids).logits, before)
    assert type(plain)(plain.config)(ids).logits.shape == before.shape


@pytest.mark.parametrize("version", ["4.57.6", "5.6.2", "6.0.0.dev0"])
def test_an_unsupported_version_runs_with_a_warning_and_loads_no_published_weights(
    mesh, monkeypatch, tmp_path, version
):
    plain, ids = model_of("Mixtral"), torch.randint(32, (6, 4))
    plain.save_pretrained(tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.warns(sf.ShardingWarning, match=f"transformers {version}.*no row travels"):
        model = sf.shard_module(copy.deepcopy(plain), {"*.experts.*": P("y")})
    with pytest.raises(sf.ShardingError, match=f"transformers {version}.*pip install"):
        sf.load(tmp_path, model)
    assert_same(model(ids).logits, plain(ids).logits, **CLOSE)
    sf.shard_module(torch.nn.Linear(3, 3), {"*": P("y")})  # no warning


def test_the_declared_range_is_the_one_that_is_checked():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert transformers_support.REQUIREMENT in project["optional-dependencies"]["examples"]


@torch.no_grad()
def test_a_static_cache_is_split_as_its_keys_are(mesh):
    model, ids = model_of("Mixtral"), torch.randint(32, (3, 4))
    whole, split = (transformers.StaticCache(model.config, max_cache_len=8) for _ in range(2))
    model(ids, past_key_values=whole)
    sf.shard_module(model, {"*.[qkv]_proj.weight": P("x")})(ids, past_key_values=split)
    assert split.layers[0].keys.spec == P(None, "x")
    assert_same(split.layers[0].keys, whole.layers[0].keys, **CLOSE)


def test_a_changed_setting_of_the_experts_is_seen_by_the_next_call(mesh):
    plain, ids = model_of("GptOss"), torch.randint(32, (6, 4))
    model = sf.shard_module(copy.deepcopy(plain), {"*.experts.*": P("y")})
    run = sf.shard(lambda ids: model(ids).logits, fullgraph=True)
    for limit in (7.0, 0.1):
        for each in (plain, model):
            each.model.layers[0].mlp.experts.limit = limit
        with torch.inference_mode():
            assert_same(run(ids), plain(ids).logits, **CLOSE)
