"""`python -m shardfn plan`."""

import contextlib
import importlib.util
import json
from types import SimpleNamespace

import pytest
import torch

import shardfn as sf
from shardfn.__main__ import main
from shardfn.errors import MemoryLimitError

transformers = pytest.importorskip("transformers")

from shardfn.integrations.transformers.planning import estimates, search  # noqa: E402
from shardfn.integrations.transformers.planning.model import Model  # noqa: E402
from shardfn.integrations.transformers.planning.parallelism import Job, Parallelism, candidates  # noqa: E402
from shardfn.integrations.transformers.planning.step import lines_for, plan_of  # noqa: E402

LLAMA = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    def save(settings, name="model", encoding="utf-8"):
        text = settings if isinstance(settings, str) else json.dumps(settings, indent=2)
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(text, encoding=encoding, newline="\r\n")
        return name

    return save


@pytest.fixture
def command(capsys):
    def run(model, *flags, **options):
        options = {"devices": 2, "hardware": "cpu", "batch": 4, "tokens": 6} | options
        try:
            status = main(["plan", model, *(f"--{name}={value}" for name, value in options.items()), *flags])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def assert_trains_as_plain_torch(lines, shape, **tolerance):
    """Two steps, so that the second loss shows the first update. Returns the lines' step."""
    exec(lines, scope := {})
    plain = transformers.AutoModelForCausalLM.from_config(scope["config"], dtype=torch.float32)
    plain.load_state_dict(sf.device_get(scope["model"].state_dict()))
    optimizer = torch.optim.AdamW(plain.parameters())
    ids = torch.randint(50, shape)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in lines):
            loss = plain(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        torch.testing.assert_close(scope["step"](ids).full_tensor().cpu(), loss, **tolerance)
    return scope


@pytest.mark.slow
def test_the_printed_lines_run_the_plan_that_is_printed(saved, command, tmp_path):
    folder = saved(LLAMA, "it's <b>&", "utf-8-sig")
    status, out, err = command(folder, "--html", devices=1)
    assert (status, err) == (0, "The plan's page is in plan.html.\n")
    page = (tmp_path / "plan.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;&amp;" in page
    step = assert_trains_as_plain_torch(out.partition("To run the first:")[2], (4, 6))["step"]
    assert f"{step.plan(torch.zeros(4, 6, dtype=torch.long)).peak_bytes / 1e3:.0f}" in out


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu", "H100"])
def test_every_row_of_the_data_has_lines_that_load_the_weights(command, hardware):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    model.save_pretrained("model")
    rows = json.loads(command("model", "--json", hardware=hardware)[1])["meshes"]
    assert len(rows) > 1 and rows[0]["planned_in_full"] and 0 < rows[0]["share_of_peak_flops"] < 1
    for row in rows:
        exec(row["lines"], scope := {})
        torch.testing.assert_close(sf.device_get(scope["model"].state_dict()), model.state_dict(), check_device=False)
        assert_trains_as_plain_torch(row["lines"], (4, 6), **{"atol": 1e-2, "rtol": 0} if hardware == "H100" else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, way",
    [
        (LLAMA | {"tie_word_embeddings": True}, Parallelism(pp=2, data=2, microbatches=2)),
        (LLAMA, Parallelism(replica=2, cp=3, tp=2)),
        (MIXTRAL, Parallelism(data=2, ep=2)),
    ],
    ids=["pipeline", "context and tensor", "experts"],
)
def test_the_lines_of_each_kind_of_parallelism(saved, settings, way):
    job = Job(Model(saved(settings)), 1, "cpu", 4, 6)
    assert_trains_as_plain_torch(lines_for(job, way), (4, 6))


@pytest.mark.slow
def test_flops_extrapolate_by_depth_and_no_plan_beats_the_bounds(saved):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 4}
    job = Job(Model(saved(LLAMA | sizes)), 4, "H100", 8, 2048)
    profile = estimates.profile_of(job, job.model.sample_depths())
    assert profile.flops * job.batch == pytest.approx(plan_of(job, Parallelism(), 4).flops)
    for way in (Parallelism(data=4), Parallelism(replica=2, tp=2), Parallelism(pp=4, microbatches=2)):
        plan = plan_of(job, way, 4)
        assert plan.seconds >= estimates.least_seconds(job, profile, way)
        assert plan.peak_bytes >= estimates.least_bytes(profile, way.shards)


def test_the_bound_on_memory_counts_only_the_weights_that_are_trained(saved):
    tower = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = LLAMA | {"model_type": "gemma3_text", "head_dim": 8, "num_key_value_heads": 2}
    model = Model(saved({"model_type": "gemma3", "text_config": text, "vision_config": tower}))
    trained = sum(weight.numel() for weight in model.whole.model.language_model.parameters())
    profile = estimates.profile_of(Job(model, 1, "cpu", 2, 4), (1,))
    assert estimates.least_bytes(profile, 1) == pytest.approx(16 * trained, rel=0.01)


@pytest.mark.slow
def test_a_finalist_that_is_refused_or_does_not_fit_rules_out_no_other(saved, monkeypatch):
    found = search.Search(Job(Model(saved(LLAMA | {"num_hidden_layers": 3})), 2, "cpu", 4, 6), lambda work: None)
    refused, too_large, *_ = (estimate.way for estimate in found._finalists())

    def planned(job, way, layers, memory_limit=None):
        if way == refused:
            raise sf.ShardingError("Refused.")
        if way == too_large and layers == 3:
            raise MemoryLimitError("Too large.")
        return SimpleNamespace(seconds=0.0 if way == too_large else 1.0, peak_bytes=1)

    monkeypatch.setattr(search, "plan_of", planned)
    assert found.run()[0].way not in (refused, too_large)


def test_a_card_that_emulates_bfloat16_gets_no_autocast(saved):
    model = Model(saved(LLAMA))
    lines = {card: lines_for(Job(model, 1, card, 4, 6), Parallelism()) for card in ("V100", "T4", "A10")}
    assert [card for card in lines if "autocast" in lines[card]] == ["A10"]


def test_candidates_have_every_kind_of_axis_and_work_for_each_device(saved):
    job = Job(Model(saved(MIXTRAL | {"num_hidden_layers": 3})), 48, "H100", 12, 1024)
    ways = list(candidates(job, experts=4))
    assert {axis for way in ways for axis in way.shape} == {"pp", "replica", "data", "ep", "cp", "tp"}
    for way in ways:
        assert way.shards * way.replica == 48 and way.pp <= 3 and way.cp <= 2 and way.tp <= 2 and 4 % way.ep == 0
        assert way.replica * way.data * way.ep <= 12 and way.microbatches <= way.rows(12)


@pytest.mark.parametrize(
    "settings, depths",
    [
        (LLAMA | {"num_hidden_layers": 2}, None),
        (LLAMA | {"num_hidden_layers": 9}, (1, 2)),
        (MIXTRAL | {"model_type": "qwen3_moe", "num_hidden_layers": 9, "mlp_only_layers": [0]}, (2, 3)),
        (MIXTRAL | {"model_type": "qwen3_moe", "num_hidden_layers": 9, "decoder_sparse_step": 2}, (2, 4)),
    ],
)
def test_the_sampled_depths_differ_by_the_layers_that_repeat(saved, settings, depths):
    assert Model(saved(settings)).sample_depths() == depths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_loads_however_an_editor_has_saved_it(saved, encoding):
    assert Model(saved(LLAMA, encoding=encoding)).config.intermediate_size == 24


XLNET = {"model_type": "xlnet", "d_model": 16, "d_head": 8, "d_inner": 24, "n_head": 2}
GEMMA = {"model_type": "gemma3_text", "num_key_value_heads": 2}


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": kind, "is_decoder": told} for kind in ("bert", "bert-generation") for told in (False, True)),
        *({"model_type": "xlm", "causal": told} for told in (False, True)),
        *(XLNET | {"attn_type": told} for told in ("bi", "uni")),
        *(GEMMA | {"use_bidirectional_attention": told} for told in (False, True)),
        {"model_type": "gpt_neox"},
        {"model_type": "cpmant", "dim_head": 8, "dim_ff": 24},
    ],
)
def test_a_model_is_accepted_only_if_it_sees_no_later_token(saved, settings):
    folder = saved(LLAMA | settings)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
    first, second = (model(torch.tensor([[5, 6, last]]), use_cache=False).logits[0, :2] for last in (7, 8))
    refusal = pytest.raises(sf.ShardingError, match="causal language models")
    with contextlib.nullcontext() if torch.equal(first, second) else refusal:
        Model(folder)


def assert_one_sentence(outcome, words):
    status, out, err = outcome
    assert status and not out and words in err
    assert err.count("\n") == 1 and err.endswith(".\n") and ". " not in err


@pytest.mark.parametrize(
    "settings, options, words",
    [
        (LLAMA, {"hardware": "H1000"}, "H200"),
        (LLAMA, {"hardware": "Tesla T4", "dtype": "bfloat16"}, "a T4 only emulates bfloat16"),
        (LLAMA, {"batch": 4 << 20, "tokens": 8192}, "--batch 8192 or fewer"),
        (LLAMA, {"devices": 0}, "--devices: give a whole number from 1"),
        (LLAMA, {"batch": -4}, "--batch: give a whole number from 1"),
        (LLAMA, {"tokens": "8k"}, "--tokens: give a whole number from 2"),
        (LLAMA, {"html": "nowhere/plan.html"}, "a folder that exists"),
        (LLAMA, {"devices": 12, "batch": 2}, "--batch 6 or more"),
        ('{"model_type": "llama",}', {}, "line 1 column"),
        ("[]", {}, '"model_type": "llama"'),
        ({"model_type": "lama"}, {}, "'llama'"),
        ({"model_type": "vit"}, {}, "causal language models"),
        (LLAMA | {"is_causal": False}, {}, "causal language models"),
        (LLAMA | {"hidden_size": "wide"}, {}, "hidden_size"),
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers"),
        (LLAMA | {"vocab_size": -1}, {}, "mend"),
        ({"model_type": "gpt2", "n_layer": 1, "n_positions": 4}, {}, "--tokens 4 or fewer"),
        (LLAMA | {"vocab_size": 10**9}, {"hardware": "H100", "batch": 1, "tokens": 2}, "try --devices"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_one_sentence(saved, command, settings, options, words):
    assert_one_sentence(command(saved(settings), **options), words)


def test_a_model_that_is_not_there_gets_one_sentence(command, tmp_path, monkeypatch):
    def refuse(name, **options):
        raise OSError("There is no such repository.\nLog in if it is private.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    assert_one_sentence(command("some/name"), "no such repository")
    assert_one_sentence(command("./no/folder"), "there is no folder")
    assert_one_sentence(command(str(tmp_path)), "has no config.json")


def test_without_transformers_it_says_what_to_install(command, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_one_sentence(command("model"), "pip install 'transformers")
