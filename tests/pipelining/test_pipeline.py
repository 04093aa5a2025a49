"""Pipelines against `grad_and_value` on one device."""

import os
import threading
import time
import warnings

import pipelined_models
import pytest
import torch
import torch.nn.functional as F
from harness import Ranks, assert_same, randn
from pipelined_models import SCHEDULES
from torch.func import grad_and_value

import shardfn as sf
from shardfn import NamedSharding, P


@pytest.fixture(scope="module")
def four():
    pool = Ranks(4)
    yield pool
    pool.close()


@pytest.fixture(params=["one-process", "ranks"])
def on_four(request):
    return request.getfixturevalue("four") if request.param == "ranks" else lambda fn, *args: [fn(*args)]


def grid(**options):
    return sf.make_mesh((2, 2), ("pp", "dp"), **options)


def layers(count=8, width=6):
    return [{"w": randn(width, width, seed=at) / 2, "b": randn(width, seed=at)} for at in range(count)]


def mlp(params, x):
    for layer in params:
        x = torch.tanh(F.linear(x, layer["w"], layer["b"]))
    return x.square().mean()


def tangled(params, x, lengths):
    """With a tied weight, a skip over the stages, a mask for all of them, and a weight that nothing uses."""
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    x = skip = torch.tanh(x @ params["tied"])
    for layer in params["layers"]:
        x = x + sf.remat(lambda layer, x: torch.sin(F.linear(x, layer["w"], layer["b"])))(layer, x) * mask
    return (x @ params["tied"].t() * skip).mean()


def tangled_args():
    return {"tied": randn(6, 6), "layers": layers(7), "unused": randn(3)}, randn(12, 6), torch.arange(12) % 7


def tangled_on_one_device():
    grads, loss = grad_and_value(tangled)(*tangled_args())
    return grads | {"unused": None}, loss


@pytest.mark.parametrize("name", pipelined_models.MODELS)
@pytest.mark.slow
def test_each_schedule_gives_an_unedited_model_the_gradients_of_one_device(name):
    pytest.importorskip("transformers")
    pipelined_models.check(name)


@pytest.mark.parametrize("options", SCHEDULES, ids=str)
@pytest.mark.slow
def test_ties_skips_and_masks_on_devices_that_hold_a_whole_stage(on_four, options):
    def run():
        params, *batch = tangled_args()
        pipe = sf.pipeline(tangled, axis="pp", microbatches=4, mesh=sf.make_mesh(4, "pp"), **options)
        assert_same(pipe(pipe.place(params, *batch), *batch), tangled_on_one_device())

    on_four(run)


@pytest.mark.slow
def test_a_gradient_is_where_its_weight_is(on_four):
    def run():
        mesh, (params, *batch) = grid(), tangled_args()
        pipe, expected = (
            sf.pipeline(tangled, axis="pp", microbatches=3, mesh=mesh),
            tangled_on_one_device(),
        )
        torch.testing.assert_close(pipe(params, *batch)[0], expected[0])
        spread = sf.device_put((params, *batch), NamedSharding(mesh, P(("pp", "dp"))))
        with sf.check_ranks():
            grads, loss = pipe(*spread)
        assert grads["tied"].sharding == spread[0]["tied"].sharding
        assert_same((grads, loss), expected)

    on_four(run)


def test_markers_end_stages_and_change_nothing_elsewhere():
    def marked(params, x):
        for at, layer in enumerate(params):
            x = torch.tanh(F.linear(x, layer["w"], layer["b"]))
            x = sf.stage_boundary({"x": x})["x"] if at in (0, 5) else x
        return x.square().mean()

    mesh, params, x = sf.make_mesh((3, 2), ("pp", "tp")), layers(), randn(10, 6)
    pipe = sf.pipeline(marked, axis="pp", microbatches=2, in_specs=(P("tp"), P()), mesh=mesh)
    placed = pipe.place(params, x)
    assert [layer["w"].mesh.ranks[0] // 2 for layer in placed] == [0, 1, 1, 1, 1, 1, 2, 2]
    assert_same(pipe(placed, x), grad_and_value(mlp)(params, x))
    assert_same(sf.shard(grad_and_value(marked), mesh=mesh, fullgraph=True)(params, x), grad_and_value(mlp)(params, x))
    with pytest.raises(sf.ShardingError, match=r"stage_boundary 2 times.*needs 2"):
        sf.pipeline(marked, axis="tp", microbatches=2, mesh=mesh)(params, x)


def test_dropout_draws_what_the_whole_batch_does(on_four):
    def noisy(params, x):
        for layer in params:
            x = F.dropout(F.linear(x, layer["w"], layer["b"]), 0.3)
        return x.square().mean()

    def run():
        params, x = layers(4), randn(8, 6)
        flat = sf.shard(grad_and_value(noisy), mesh=grid())
        torch.manual_seed(1)
        expected = sf.device_get(flat(params, x))
        for options in SCHEDULES:
            torch.manual_seed(1)
            assert_same(
                sf.pipeline(noisy, axis="pp", microbatches=4, in_specs=P("dp"), mesh=grid(), **options)(params, x),
                expected,
            )

    on_four(run)


def test_a_checkpoint_moves_between_a_pipelined_and_a_flat_run(on_four, tmp_path):
    def run():
        mesh, params, x = grid(), layers(4), randn(8, 6)
        pipe = sf.pipeline(mlp, axis="pp", microbatches=2, in_specs=P("dp"), mesh=mesh)
        flat = sf.device_put(params, NamedSharding(mesh, P(None)))
        sf.save(flat, tmp_path / "flat")
        placed = sf.load(tmp_path / "flat", pipe.place(*sf.tree.map(lambda t: t.to("meta"), (params, x))))
        for tree, grads in ((placed, pipe(placed, x)[0]), (params, grad_and_value(mlp)(params, x)[0])):
            for weight, grad in zip(sf.tree.leaves(tree), sf.tree.leaves(grads)):
                weight.grad = grad
            torch.nn.utils.clip_grad_norm_(sf.tree.leaves(tree), 0.01)
            torch.optim.Adam(sf.tree.leaves(tree), lr=0.1).step()
        sf.save(placed, tmp_path / "pipelined")
        assert_same(sf.load(tmp_path / "pipelined", flat), params)

    on_four(run)


def test_weights_are_gathered_and_reduced_once_a_step_unless_memory_is_short(tmp_path):
    mesh, params, x = sf.make_mesh((2, 3), ("pp", "dp")), layers(12, 24), randn(4 * 3 * 128, 24)

    def run(memory_limit):
        pipe = sf.pipeline(mlp, axis="pp", microbatches=4, in_specs=P("dp"), mesh=mesh, memory_limit=memory_limit)
        placed = pipe.place(params, x)
        with sf.count_collectives() as log:
            result = pipe(placed, x)
        assert_same(result, grad_and_value(mlp)(params, x))
        return pipe.plan(placed, x), [collective.kind for collective in log]

    plan, kinds = run(None)
    assert (kinds.count("all_gather"), kinds.count("reduce_scatter"), kinds.count("send")) == (
        24,
        24,
        10,
    )  # with the loss, and a bias's gradient
    assert len(plan.stages) == 2 and plan.flops == 4 * max(stage.flops for stage in plan.stages)
    assert plan.bubble == pytest.approx(1 / 4, abs=0.1)
    plan.to_html(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text().count(" of microbatch ") == 2 * 2 * 4
    small, kinds = run(0.85 * plan.peak_bytes)
    assert small.peak_bytes <= 0.85 * plan.peak_bytes and small.recomputed_flops
    with pytest.raises(sf.ShardingError, match="no plan for the devices at pp=0 fits"):
        run(1000)


def test_cuts_keep_to_where_the_weights_have_been_placed():
    mesh, params, x = grid(), layers(6), randn(4, 6)
    placed = [sf.device_put(layer, NamedSharding(mesh.select(pp=min(at, 1)), P())) for at, layer in enumerate(params)]
    pipe = sf.pipeline(mlp, axis="pp", microbatches=2, mesh=mesh)
    with sf.count_collectives() as log, warnings.catch_warnings(action="error", category=sf.ShardingWarning):
        result = pipe(placed, x)
    assert sum(collective.kind == "handover" and "[6,6]" in collective.change for collective in log) == 0
    assert_same(result, grad_and_value(mlp)(params, x))
    with pytest.warns(sf.ShardingWarning, match="not on their stages"):
        assert_same(pipe(placed[::-1], x), grad_and_value(mlp)(params[::-1], x))


def test_what_loss_fn_closes_over_is_read_on_every_call():
    frozen, scale = layers(4), {"by": 2.0}

    def adapted(params, x):
        merged = [{"w": base["w"] + a @ a.t(), "b": base["b"]} for base, a in zip(frozen, params)]
        return scale["by"] * mlp(merged, x)

    params, x = [randn(6, 2, seed=at) for at in range(4)], randn(4, 6)
    pipe = sf.pipeline(adapted, axis="pp", microbatches=2, in_specs=P("dp"), mesh=grid())
    for _ in range(2):
        assert_same(pipe(params, x), grad_and_value(adapted)(params, x))
        frozen[1]["w"].add_(1)
        scale["by"] = 3.0


def test_loops_autocast_and_a_loss_that_differentiates():
    def looped(params, x):
        for layer in params:
            x = sf.scan(lambda x, _, layer=layer: (F.linear(x, layer["w"], layer["b"]).tanh(), None), x, length=2)[0]
        return x.square().mean()

    def penalised(params, x):
        return torch.func.grad(lambda x: mlp(params, x))(x).square().sum()

    def narrow(params, x):
        with torch.autocast("cpu"):
            return mlp(params, x).float()

    params, x = layers(4), randn(8, 6)
    for loss_fn, close in ((looped, {}), (penalised, {}), (narrow, {"rtol": 0.02, "atol": 2e-3})):
        args = sf.tree.map(torch.Tensor.float, (params, x)) if close else (params, x)
        pipe = sf.pipeline(loss_fn, axis="pp", microbatches=2, in_specs=P("dp"), mesh=grid(), schedule="zero_bubble")
        assert_same(pipe(*args), grad_and_value(loss_fn)(*args), **close)


def test_experts_and_shard_map_run_within_stages_on_a_mesh_over_some_ranks(anywhere):
    def mixture(params, x):
        for layer in params:
            weights, ids = (x @ layer["router"]).softmax(-1).topk(2)
            found = sf.map_experts(lambda w, rows, ends: F.grouped_mm(rows, w, offs=ends), layer["experts"], x, ids)
            x = x + (weights[..., None] * found).sum(1).tanh()
            x = sf.shard_map(torch.sin, in_specs=P("ep"), out_specs=P("ep"))(x) if hasattr(x, "mesh") else x.sin()
        return x.square().mean()

    def run():
        params = [{"router": torch.randn(8, 4), "experts": torch.randn(4, 8, 8) / 3} for _ in range(3)]
        mesh, x = sf.Mesh([[5, 1], [2, 4]], ("pp", "ep")), torch.randn(12, 8)
        specs = [{"router": P(), "experts": P("ep")}] * 3, P("ep")
        pipe = sf.pipeline(mixture, axis="pp", microbatches=2, in_specs=specs, mesh=mesh)
        assert_same(pipe(pipe.place(params, x), x), grad_and_value(mixture)(params, x))

    anywhere(run)


def test_two_names_for_a_weight_stay_one_and_narrow_gradients_are_rounded_once():
    params, x = sf.tree.map(torch.Tensor.bfloat16, (layers(4), randn(1, 6).expand(300, 6)))
    params[3]["w"] = params[0]["w"].detach()
    pipe = sf.pipeline(mlp, axis="pp", microbatches=300, mesh=sf.make_mesh(2, "pp"))
    with warnings.catch_warnings(action="error", category=sf.ShardingWarning):
        placed = pipe.place(params, x)
        assert placed[0]["w"] is placed[3]["w"]
        grads, loss = grad_and_value(mlp)(params, x[:1])
        grads[0]["w"] = grads[3]["w"] = grads[0]["w"] + grads[3]["w"]
        assert_same(pipe(placed, x), (grads, loss), rtol=0.016, atol=1e-3)


def test_bad_input_is_refused_before_anything_runs():
    params, x, norm = layers(4), randn(12, 6), torch.nn.BatchNorm1d(6).double()
    for loss_fn, args, options, words in [
        (mlp, (params[:1], x), {}, "too small for 2 stages"),
        (mlp, (params, x), {"microbatches": 3, "schedule": "interleaved", "chunks": 2}, "a multiple of 2"),
        (mlp, (params, x), {"microbatches": 0}, "positive integer"),
        (mlp, (params, x), {"schedule": "1F1B"}, "is not one of"),
        (mlp, (params, x), {"chunks": 2}, "Leave chunks out"),
        (mlp, (params, x), {"axis": "p"}, "no axis 'p'"),
        (mlp, (params, x), {"in_specs": P("pp")}, "other than 'pp'"),
        (mlp, (params, x), {"donate_argnums": 0}, "no donate_argnums"),
        (mlp, (params, x.to("meta")), {}, "meta tensor"),
        (mlp, (params,), {}, "no batch"),
        (mlp, (norm, x), {}, "holds a module"),
        (lambda params, x: mlp(params, x)[None], (params, x), {}, "no dims"),
        (lambda params, x: x.sum(), (params, x), {}, "does not depend on params"),
        (lambda params, x: mlp(params, x) * x.max().item(), (params, x), {}, "can't be traced"),
    ]:
        with pytest.raises(sf.ShardingError, match=words), sf.count_collectives(0):
            sf.pipeline(loss_fn, **{"axis": "pp", "microbatches": 2, "mesh": grid()} | options)(*args)


def classifier(params, x, labels):
    for layer in params:
        x = torch.tanh(F.linear(x, layer["w"], layer["b"]))
    return F.cross_entropy(x, labels)


def test_ignored_labels_and_a_count_that_does_not_divide_give_the_whole_batchs_gradients(on_four):
    def run():
        params, x, labels = layers(4), randn(14, 6), (torch.arange(14) % 6).masked_fill(torch.arange(14) % 7 < 4, -100)
        pipe = sf.pipeline(classifier, axis="pp", microbatches=3, in_specs=P("dp"), mesh=grid())
        assert_same(
            pipe(pipe.place(params, x, labels), x, labels=labels), grad_and_value(classifier)(params, x, labels)
        )

    on_four(run)


def test_frozen_parameters_and_buffers_get_no_gradient_and_no_grad_runs_no_backward_pass():
    params, x = sf.tree.map(torch.nn.Parameter, layers(4)), randn(8, 6)
    params[1]["w"].requires_grad_(False)
    params[2]["b"] = params[2]["b"].detach()
    params[0]["w"].register_hook(lambda grad: 2 * grad)
    pipe = sf.pipeline(mlp, axis="pp", microbatches=2, mesh=grid())
    found, training = pipe(params, x), pipe.plan(params, x)
    (loss := mlp(params, x)).backward()
    assert_same(found, (sf.tree.map(lambda weight: weight.grad, params), loss))
    with torch.no_grad():
        assert_same(pipe(params, x), (sf.tree.map(lambda weight: None, params), loss))
        assert pipe.plan(params, x).flops < training.flops / 2


def test_a_checkpoint_that_would_recompute_with_a_modules_own_weights_is_refused():
    class Recomputed(torch.nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False).square().mean()

    model, x = Recomputed(*(torch.nn.Linear(6, 6) for _ in range(4))).double(), randn(8, 6)
    pipe = sf.pipeline(lambda p, x: torch.func.functional_call(model, p, x), axis="pp", microbatches=2, mesh=grid())
    placed = pipe.place(dict(model.named_parameters()), x)
    with pytest.raises(sf.ShardingError, match="checkpoint under functional_call"):
        pipe(placed, x)


def test_a_grad_scaler_unscales_gradients_on_all_rows():
    params, x, scaler = sf.tree.map(torch.Tensor.float, layers(4)), torch.randn(8, 6), torch.amp.GradScaler("cpu", 4.0)
    scaler.scale(torch.ones(()))  # it makes its scale on first use
    pipe = sf.pipeline(lambda *args: scaler.scale(mlp(*args)), axis="pp", microbatches=2, mesh=grid())
    placed = pipe.place(params, x)
    for weight, grad in zip(sf.tree.leaves(placed), sf.tree.leaves(pipe(placed, x)[0])):
        weight.grad = grad
    scaler.unscale_(torch.optim.SGD(sf.tree.leaves(placed)))
    assert_same(sf.tree.map(lambda weight: weight.grad, placed), grad_and_value(mlp)(params, x)[0])


def test_a_stage_that_raises_is_an_error_on_all_ranks_and_they_can_go_on(four):
    def run():
        params, x, labels = layers(4), randn(8, 6), torch.arange(8) % 6
        pipe = sf.pipeline(classifier, axis="pp", microbatches=4, in_specs=P("dp"), mesh=grid())
        placed, errors = pipe.place(params, x, labels), []
        assert_same(pipe(placed, x, labels), grad_and_value(classifier)(params, x, labels))
        for batch in (
            (x, labels.index_fill(0, torch.tensor(3), 99)),
            (x[: 7 if sf.process_index() == 2 else 8], labels),
        ):
            with pytest.raises((sf.ShardingError, IndexError)) as raised:
                pipe(placed, *batch)
            errors.append(f"{raised.typename}: {raised.value}")
        assert_same(pipe(placed, x, labels), grad_and_value(classifier)(params, x, labels))
        return errors

    errors = four(run)
    assert errors[2][0].startswith("IndexError")
    assert all("2 raised an error" in first and "Target 99" in first for first, _ in errors[:2]), errors
    assert all("ShardingError" in second and "rank 2" in second for _, second in errors), errors


def test_a_stage_that_dies_is_an_error_on_the_others(four):
    def run():
        params, x = layers(4), randn(8, 6)
        pipe = sf.pipeline(mlp, axis="pp", microbatches=4, in_specs=P("dp"), mesh=grid())
        pipe(params, x)
        if sf.process_index() == 3:  # it answers the pool, and dies at its first message
            torch.distributed.irecv = lambda *args: (time.sleep(0.3), os._exit(0))
            return threading.Thread(target=pipe, args=(params, x)).start()
        with pytest.raises(sf.ShardingError) as raised:
            pipe(params, x)
        return str(raised.value)

    messages = four(run)
    four.close()
    assert all("rank 3 died" in message for message in messages[:3]), messages


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_trace_for_parameters_does_not_serve_plain_tensors(is_sharded):
    def loss_fn(weights, x):
        return ((x @ weights[0]).tanh() @ weights[1]).square().sum()

    mesh = sf.make_mesh((2, 1), ("pp", "dp"))
    pipe = sf.pipeline(loss_fn, axis="pp", microbatches=2, mesh=mesh)
    weights, x = [randn(4, 4), randn(4, 4, seed=1)], randn(4, 4)
    first, second = pipe.place(weights, x) if is_sharded else weights
    grads, _ = pipe([torch.nn.Parameter(first), torch.nn.Parameter(second, requires_grad=False)], x)
    assert grads[1] is None
    assert_same(pipe([first.detach().requires_grad_(), second], x), grad_and_value(loss_fn)(weights, x))
