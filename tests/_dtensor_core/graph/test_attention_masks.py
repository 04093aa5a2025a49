"""Masks that a trace proves causal or full are dropped, repeated keys are grouped again, and all others stay."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches_one_device, assert_same, randn
from torch.utils.checkpoint import checkpoint

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.capture import recording
from shardfn._dtensor_core.graph import grouped_keys
from shardfn._dtensor_core.host import schemas

N = 7
FLOAT = {"dtype": torch.float64}


@pytest.fixture
def kernels(monkeypatch):
    """For each attention kernel in the latest traced graph, its kind of mask and its number of key heads."""
    found, simplify = [], recording.simplify

    def noting(graph):
        simplify(graph)
        found.clear()
        for node in graph.calls():
            if node.call.op in (*grouped_keys._FORWARD, *grouped_keys._BACKWARD):
                given = schemas.by_name(node.call.op, node.call.args, node.call.kwargs)
                kind = "dense" if given["attn_mask"] else "causal" if given["is_causal"] else "full"
                found.append((kind, node.call.operands[given["key"].index].shape[1]))

    monkeypatch.setattr(recording, "simplify", noting)
    return found


def lower(n=N):
    return torch.ones(n, n, dtype=torch.bool).tril()


def distance(n=N):
    return torch.arange(n)[:, None] - torch.arange(n)


def with_a_hole():
    mask = lower()
    mask[5, 2] = False
    return mask


def documents(numbers):
    numbers = torch.tensor(numbers)[:, None]
    return lower() & (numbers[..., None] == numbers[..., None, :])


def by_vmap():
    return torch.vmap(torch.vmap(lambda i, j: j <= i, (None, 0)), (0, None))(torch.arange(N), torch.arange(N))


MASKS = {
    "tril": ("causal", lower),
    "not triu": ("causal", lambda: ~torch.ones(N, N).triu(1).bool()),
    "transposed triu": ("causal", lambda: (torch.ones(N, N).triu() == 1).T),
    "arange": ("causal", lambda: torch.arange(3, N + 3)[None] < torch.arange(4.0, N + 4)[:, None]),
    "written in place": ("causal", lambda: torch.empty(N, N, **FLOAT).fill_(-math.inf).triu_(1)),
    "masked_fill": ("causal", lambda: torch.zeros(N, N, **FLOAT).masked_fill_(distance() < 0, -math.inf)),
    "lowest float": ("causal", lambda: (1 - lower().double()) * torch.finfo(torch.float64).min),
    "cut from a larger": ("causal", lambda: lower(20).view(1, 1, 20, 20)[:, :, 4 : 4 + N, 4 : 4 + N]),
    "repeated": ("causal", lambda: lower().repeat(2, 6, 1, 1)),
    "wide window": ("causal", lambda: (distance() >= 0) & (distance() < N)),
    "one document": ("causal", lambda: documents([[1] * N] * 2)),
    "vmap": ("causal", by_vmap),
    "everything": ("full", lambda: distance().abs() < N),
    "every key": ("full", lambda: torch.zeros(2, 1, 1, N, **FLOAT)),
    "window": ("dense", lambda: (distance() >= 0) & (distance() < N - 1)),
    "one ahead": ("dense", lambda: torch.ones(N, N, dtype=torch.bool).tril(1)),
    "cut off the diagonal": ("dense", lambda: lower(20)[5 : 5 + N, 4 : 4 + N]),
    "every other row": ("dense", lambda: lower(20)[: 2 * N : 2, :N]),
    "reshaped": ("dense", lambda: lower(2 * N).view(-1)[: N * N].view(N, N)),
    "future": ("dense", lambda: lower().T),
    "hole": ("dense", with_a_hole),
    "two documents in one row": ("dense", lambda: documents([[1] * N, [1] * (N - 1) + [2]])),
    "unequal steps": ("dense", lambda: torch.arange(N) <= 2 * torch.arange(N)[:, None]),
    "rounded positions": ("dense", lambda: (at := torch.arange(255, 255 + N)).bfloat16() <= at[:, None]),
    "ones as a bias": ("dense", lambda: lower().double()),
    "finite penalty": ("dense", lambda: torch.full((N, N), -1e9, **FLOAT).triu(1)),
    "slopes": ("dense", lambda: (-distance()).double().masked_fill(distance() < 0, -math.inf)),
    "first key alone": ("dense", lambda: torch.ones(1, N, dtype=torch.bool).tril()),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_if_it_is_causal_or_full(name, mesh, kernels):
    kind, make = MASKS[name]

    def attend(x):
        return F.scaled_dot_product_attention(x, x.cos(), x.sin(), make())

    assert_matches_one_device(attend, "shard", mesh, (randn(2, 6, N, 4), P("x", "y")))
    assert kernels == [(kind, 6)] * 2


def random_mask(draw, depth):
    """A function that gives a boolean matrix. Most are causal or nearly so."""
    size, start, shift, step = N + 2, draw.randrange(3), draw.choice([0, 0, 0, 1, -1, N]), draw.choice([1, 1, 2, -1])
    if not depth:
        rows, columns = slice(start, start + N), slice(other := draw.choice([start, start, 1]), other + N)
        return draw.choice(
            [
                lambda: torch.ones(size, size).tril(shift)[rows, columns] > 0,
                lambda: torch.ones(size, size).triu(shift).T[rows, columns] > 0,
                lambda: (torch.arange(size) * step)[columns] <= torch.arange(size)[rows, None] * step + shift,
                lambda: distance(size)[rows, columns] // step >= shift,
                lambda: (torch.arange(N) >= shift).expand(N, N),
            ]
        )
    a, b = random_mask(draw, depth - 1), random_mask(draw, depth - 1)
    joins = [lambda: a() & b(), lambda: a() | b(), lambda: a().tril(shift), lambda: a().where(b(), ~a().T)]
    return draw.choice(joins)


def test_random_masks_give_one_devices_result(kernels):
    draw, x = random.Random(0), randn(1, 1, N, 4)
    masks = [random_mask(draw, draw.randrange(3)) for _ in range(120)]

    def attend(x):
        return [F.scaled_dot_product_attention(x, x, x, make()) for make in masks]

    assert_same(sf.shard(attend, mesh=sf.make_mesh(1, "x"), fullgraph=True)(x), attend(x))
    assert {kind for kind, _ in kernels} == {"causal", "full", "dense"}


def test_a_mask_that_depends_on_an_input_is_read_on_every_call(mesh, traces):
    def attend(x, is_token):
        return F.scaled_dot_product_attention(x, x, x, lower() & is_token)

    x, run = randn(2, 3, N, 4), sf.shard(attend, fullgraph=True)
    for is_token in (torch.arange(N) < N, torch.arange(N) < 3):
        assert_same(run(x, is_token), attend(x, is_token))
    assert len(traces) == 1


def test_a_constant_mask_keeps_its_gradient(mesh):
    def by_bias(x):
        bias = torch.full((N, N), -math.inf, **FLOAT).triu(1).requires_grad_()
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, bias).square().sum(), bias)[0]

    assert_same(sf.shard(by_bias, fullgraph=True)(x := randn(2, 3, N, 4)), by_bias(x))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive_gives_one_devices_result(mesh, scale):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, lower(), scale=scale)

    assert_matches_one_device(attend, "shard", mesh, (randn(2, 3, N, 4), P("x")))


def test_a_mask_of_the_wrong_shape_is_still_refused(mesh):
    with pytest.raises(RuntimeError, match=r"size|shape"):
        sf.shard(lambda x: F.scaled_dot_product_attention(x, x, x, lower().expand(5, 1, N, N)))(randn(2, 3, N, 4))


def grouped(q, k, mask=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, k.cos()))
    return F.scaled_dot_product_attention(q, k, v, lower(q.shape[2]) if mask is None else mask)


def in_a_loop(q, k):
    mask = lower()
    return sf.scan(lambda q, k: (grouped(q, k, mask), None), q, torch.stack([k, -k]))[0]


def in_shard_map(q, k):
    return sf.shard_map(grouped, in_specs=P("x"), out_specs=P("x"))(q, k)


@pytest.mark.parametrize(
    ("fn", "plain"),
    [
        (grouped, grouped),
        (lambda q, k: checkpoint(grouped, q, k, lower(), use_reentrant=False), grouped),
        (lambda q, k: checkpoint(grouped, q, k, lower(), use_reentrant=True), grouped),
        (in_a_loop, lambda q, k: grouped(grouped(q, k), -k)),
        (in_shard_map, grouped),
    ],
    ids=["direct", "checkpoint", "reentrant checkpoint", "scan", "shard_map"],
)
@pytest.mark.parametrize("heads", [1, 2])
def test_both_passes_are_causal_and_take_grouped_keys(fn, plain, heads, mesh, kernels):
    def gradients(fn):
        return lambda *args: torch.autograd.grad(fn(*args).square().sum(), args)

    args = randn(2, 6, N, 4).requires_grad_(), randn(2, heads, N, 4, seed=1).requires_grad_()
    found = gradients(sf.shard(fn, in_specs=(P("x", "y"), P("x")), fullgraph=True))(*args)
    assert_same(found, gradients(plain)(*args))
    assert len(kernels) >= 2 and set(kernels) == {("causal", heads)}


@pytest.mark.parametrize("queries", [1, N])
@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("spec", [P("x", "y"), P("y", "x"), P(None, None, "x")], ids=str)
def test_keys_are_grouped_under_a_dense_mask(queries, mask_heads, spec, mesh, kernels):
    def attend(q, k, mask):
        out = grouped(q, k, mask)
        return out, torch.autograd.grad(out.square().sum(), (q, k))

    q, k = randn(2, 6, queries, 4).requires_grad_(), randn(2, 2, N, 4, seed=1).requires_grad_()
    mask = randn(2, mask_heads, queries, N, seed=2)
    assert_same(sf.shard(attend, in_specs=(spec, P(), P()), fullgraph=True)(q, k, mask), attend(q, k, mask))
    assert kernels == [("dense", 2)] * 2


def test_repeated_keys_that_are_differentiated_get_a_gradient_for_each_copy(mesh):
    def by_copies(q, k):
        def loss(copies):
            return F.scaled_dot_product_attention(q, copies, copies, lower()).square().sum()

        return torch.func.grad(loss)(k.repeat_interleave(3, 1))

    args = randn(2, 6, N, 4), randn(2, 2, N, 4, seed=1)
    assert_same(sf.shard(by_copies, fullgraph=True)(*args), by_copies(*args))


def test_heads_that_repeat_in_turn_are_not_taken_for_groups(mesh):
    def attend(q, k):
        k = k[:, None].expand(2, 3, 2, N, 4).reshape(q.shape)
        return F.scaled_dot_product_attention(q, k, k, lower())

    assert_matches_one_device(attend, "shard", mesh, (randn(2, 6, N, 4), P()), (randn(2, 2, N, 4, seed=1), P()))


def test_a_million_tokens_under_a_mask_are_planned_on_the_ring():
    def plan(attend):
        args = [torch.empty(1, heads, 1 << 20, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2)]
        gradient, spec = torch.func.grad(lambda *args: attend(*args).sum(), (0, 1)), P(None, None, "cp")
        mesh = sf.AbstractMesh((8,), ("cp",), hardware="H100")
        return sf.shard(gradient, mesh=mesh, in_specs=spec, out_specs=spec).plan(*args)

    masked = plan(grouped)
    causal = plan(lambda q, k: F.scaled_dot_product_attention(q, k, k.cos(), is_causal=True, enable_gqa=True))
    assert masked.bytes_sent == causal.bytes_sent and masked.peak_bytes <= 1.1 * causal.peak_bytes


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("Llama", {}, {("causal", 2)}),
        ("Llama", {"reentrant": False, "autocast": True}, {("causal", 2)}),
        ("Qwen3", {"reentrant": True}, {("causal", 2)}),
        ("Mistral", {"sliding_window": 12}, {("causal", 2)}),
        ("Gemma3Text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, None),
    ],
)
def test_a_transformers_model_without_a_cache_runs_causal_kernels(family, options, expected, mesh, kernels):
    transformers, options = pytest.importorskip("transformers"), dict(options)
    reentrant, autocast = options.pop("reentrant", None), options.pop("autocast", False)
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_attention_heads": 6, "num_key_value_heads": 2}
    options |= {"vocab_size": 19, "head_dim": 4, "num_hidden_layers": len(options.get("layer_types", [0]))}
    plain = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes, **options))
    model, ids = sf.shard_module(copy.deepcopy(plain), {}), torch.randint(19, (2, 12))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def step(model, ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss, [weight.grad for weight in model.parameters()]

    found = sf.shard(lambda ids: step(model, ids), in_specs=P("x"), fullgraph=True)(ids)
    assert_same(found, step(plain, ids), **({"atol": 5e-3, "rtol": 2e-2} if autocast else {}))
    assert set(kernels) == (expected or {("dense", 2), ("causal", 2)})
