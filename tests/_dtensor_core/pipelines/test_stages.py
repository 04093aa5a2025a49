"""`shard(stages=)` against the same function on one device."""

import copy

import pytest
import random_models
import torch
import torch.nn.functional as F
from harness import Ranks, assert_same, mesh_2x3, randn
from torch import nn

import shardfn as sf
from shardfn import NamedSharding, P


def stack(depth=4, width=6, between=nn.Tanh):
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), between()))).double()


def batch(rows=24, width=6):
    return randn(rows, width), (torch.arange(rows) % width).masked_fill(torch.arange(rows) % 8 < 3, -100)


def in_stages(fn, **options):
    """Two stages, each on three devices."""
    return sf.shard(fn, **{"mesh": mesh_2x3(), "in_specs": P("y"), "stages": "x", "microbatches": 4} | options)


def sharded_copy(model):
    return sf.shard_module(copy.deepcopy(model), {"*.weight": P("y")}, mesh_2x3())


def training_step(model, optimizer):
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return {"loss": loss.detach(), "norm": norm}

    return step


def assert_trains_alike(plain, model, steps=3, **options):
    optimizers = [torch.optim.AdamW(own.parameters(), 0.05, eps=1e-3) for own in (plain, model)]
    want, step = training_step(plain, optimizers[0]), in_stages(training_step(model, optimizers[1]), **options)
    for _ in range(steps):
        assert_same(step(*batch()), want(*batch()))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] /= 2
    assert_same(model.state_dict(), plain.state_dict())
    return step, optimizers[1]


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_models_equal_one_device(first):
    assert random_models.failures(range(first, first + 4), staged=True) == []


@pytest.mark.slow
def test_random_models_equal_one_device_on_ranks():
    pool = Ranks(4)
    try:
        assert pool(random_models.failures, range(100, 106), 4, True) == [[]] * 4
    finally:
        pool.close()


def test_a_last_batch_of_one_row_on_each_device_runs_whole_and_moves_no_weight():
    model = sharded_copy(plain := stack())
    want, step = (training_step(own, torch.optim.SGD(own.parameters(), 0.1)) for own in (plain, model))
    step = in_stages(step)
    assert_same(step(*batch()), want(*batch()))
    rows, last = [weight.mesh for weight in model.parameters()], (randn(3, 6), torch.arange(3))
    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 4 microbatches"):
        assert_same(step(*last), want(*last))
    assert_same(model.state_dict(), plain.state_dict())
    assert [weight.mesh for weight in model.parameters()] == rows


@pytest.mark.parametrize("depth", [2, 4])
def test_one_row_runs_whole_where_only_the_hidden_dims_of_a_few_layers_could_be_cut(depth):
    def loss(weights, x):
        for w in weights:
            x = (x @ w).tanh()
        return x.square().mean()

    args = [randn(8, 8, seed=at) for at in range(depth)], randn(1, 8)
    pipe = sf.pipeline(loss, axis="x", microbatches=4, mesh=sf.make_mesh(2, "x"))
    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 4 microbatches"):
        assert_same(pipe(*args), torch.func.grad_and_value(loss)(*args))
    assert pipe.plan(*args).microbatches == 1


def test_a_lone_sequence_has_its_layers_dealt_out_in_order():
    def gradients(x):
        for layer in model[:-1]:
            x = F.scaled_dot_product_attention(*[layer(x)] * 3)
        model[-1](x).logsumexp(-1).mean().backward()

    model = sf.shard_module(nn.Sequential(*(nn.Linear(64, n) for n in (64, 64, 64, 2048))).double(), {}, mesh_2x3())
    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 4 microbatches"):
        in_stages(gradients).place(randn(3, 1, 16, 64))
    rows = [int(layer.weight.mesh == mesh_2x3().select(x=1)) for layer in model]
    assert rows == sorted(rows) and rows[0] == 0 and rows[-1] == 1


def test_each_of_several_updates_in_one_call_goes_through_all_the_stages():
    def repeated(model, times):
        step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
        return lambda *args: [step(*args) for _ in range(times)]

    mesh, plain = sf.make_mesh((2, 1), ("x", "y")), stack()
    model = sf.shard_module(copy.deepcopy(plain), {}, mesh)
    once, thrice = (in_stages(repeated(model, times), mesh=mesh) for times in (1, 3))
    assert_same(thrice(*batch(96)), repeated(plain, 3)(*batch(96)))
    assert_same(model.state_dict(), plain.state_dict())
    assert thrice.plan(*batch(96)).flops == 3 * once.plan(*batch(96)).flops


def test_a_second_pass_with_weights_made_from_gradients_is_not_too_small():
    def adapted(x, labels):
        weights = dict(model.named_parameters())
        grads = torch.autograd.grad(F.cross_entropy(model(x), labels), list(weights.values()))
        moved = {name: weight - grad for (name, weight), grad in zip(weights.items(), grads)}
        loss = F.cross_entropy(torch.func.functional_call(model, moved, x), labels)
        return loss.detach(), torch.autograd.grad(loss, list(weights.values()))

    model = stack()
    want, model = adapted(*batch(96)), sharded_copy(model)
    assert_same(in_stages(adapted)(*batch(96)), want)


def test_factored_optimizer_state_follows_its_weights_to_their_stages():
    model = sharded_copy(plain := stack())
    for own, wrappers in (plain, [lambda fn: fn] * 2), (model, [lambda fn: sf.shard(fn, mesh=mesh_2x3()), in_stages]):
        optimizer = torch.optim.Adafactor(own.parameters())
        for wrapped in wrappers:
            optimizer.zero_grad()
            wrapped(lambda x, labels, own=own: F.cross_entropy(own(x), labels).backward())(*batch())
            optimizer.step()
    assert_same(model.state_dict(), plain.state_dict())


def test_the_ordinary_loop_moves_weights_and_state_to_their_stages_and_updates_them_there(anywhere):
    def run():
        plain = stack(8)
        plain[14].weight = plain[0].weight
        model, mesh = sharded_copy(plain), mesh_2x3()
        step, optimizer = assert_trains_alike(plain, model)
        assert [model[at].bias.mesh for at in (0, 14)] == [mesh.select(x=0), mesh.select(x=1)]
        for weight in model.parameters():
            assert weight.sharding == weight.grad.sharding == optimizer.state[weight]["exp_avg"].sharding
        assert model[0].weight.spec == P("y", None)
        with sf.count_collectives() as log:
            step(*batch())
        assert "handover" not in {collective.kind for collective in log}

    anywhere(run)


def test_a_plain_module_and_an_optimiser_that_has_stepped_are_moved_too():
    plain, model = stack(), stack()
    model.load_state_dict(plain.state_dict())
    optimizers = [torch.optim.Adam(own.parameters(), 0.05, eps=1e-3) for own in (plain, model)]
    want, step = training_step(plain, optimizers[0]), training_step(model, optimizers[1])
    want(*batch()), step(*batch())
    assert_same(in_stages(step)(*batch()), want(*batch()))
    assert_same(model.state_dict(), plain.state_dict())
    assert optimizers[1].state[model[6].weight]["exp_avg_sq"].mesh == model[6].weight.mesh == mesh_2x3().select(x=1)


def test_batch_norm_runs_whole_across_the_stages_and_keeps_its_statistics():
    plain = stack(between=lambda: nn.BatchNorm1d(6))
    model = sharded_copy(plain)
    with pytest.warns(sf.ShardingWarning, match="runs whole"):
        assert_trains_alike(plain, model, steps=2)
    assert len({weight.mesh for weight in model.parameters()}) == 2


def test_gradients_add_up_over_calls_and_an_evaluation_finds_the_weights_where_they_are():
    plain = stack()
    model, (x, labels) = sharded_copy(plain), batch()
    accumulate = in_stages(lambda x, labels: F.cross_entropy(model(x), labels).backward())
    for _ in range(2):
        accumulate(x, labels), F.cross_entropy(plain(x), labels).backward()
    assert_same([weight.grad for weight in model.parameters()], [weight.grad for weight in plain.parameters()])
    meshes = [weight.mesh for weight in model.parameters()]
    with torch.no_grad():
        assert_same(in_stages(model.forward, microbatches=3)(x), plain(x))
    assert [weight.mesh for weight in model.parameters()] == meshes


def test_a_pure_step_leaves_its_new_weights_on_their_stages():
    def step(weights, x):
        def loss(weights):
            h = x
            for w in weights:
                h = (h @ w).tanh()
            return h.square().mean()

        return [w - 0.1 * grad for w, grad in zip(weights, torch.func.grad(loss)(weights))]

    weights, x = [randn(6, 6, seed=at) for at in range(4)], randn(24, 6)
    staged = in_stages(step, in_specs=(None, P("y")))
    once = staged(weights, x)
    with sf.count_collectives() as log:
        twice = staged(once, x)
    assert_same(twice, step(step(weights, x), x))
    assert len({w.mesh for w in once}) == 2 and "handover" not in {collective.kind for collective in log}


def test_a_meta_module_is_placed_and_then_loaded(tmp_path):
    plain = stack()
    sf.save(plain.state_dict(), tmp_path / "weights")
    model = sharded_copy(copy.deepcopy(plain).to("meta"))
    step = in_stages(lambda x, labels: F.cross_entropy(model(x), labels).backward())
    step.place(*batch())
    meshes = [weight.mesh for weight in model.parameters()]
    sf.load(tmp_path / "weights", model)
    step(*batch()), F.cross_entropy(plain(batch()[0]), batch()[1]).backward()
    assert len(set(meshes)) == 2 and [weight.mesh for weight in model.parameters()] == meshes
    assert_same([weight.grad for weight in model.parameters()], [weight.grad for weight in plain.parameters()])


def test_a_fused_optimiser_skips_an_overflow_on_all_stages():
    plain = stack().float()
    model = sharded_copy(plain)

    def scaled_step(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        scaler.scale(torch.ones(()))  # it makes its scale on first use

        def step(x, labels):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), labels)).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    want, step, (x, labels) = scaled_step(plain), in_stages(scaled_step(model)), batch()
    for scale in (1.0, torch.inf, 1.0):
        want(x.float() * scale, labels), step(x.float() * scale, labels)
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_stages_compile():
    def loss(weights, x):
        return ((x @ weights[0]).tanh() @ weights[1]).square().mean()

    args, step = ([randn(6, 6, seed=at) for at in range(2)], randn(8, 6)), torch.func.grad(loss)
    assert_same(sf.shard(step, mesh=sf.make_mesh(2, "x"), stages="x", microbatches=2, compile=True)(*args), step(*args))


def test_a_constraint_may_name_the_whole_mesh():
    plain, mesh, x = stack(), mesh_2x3(), batch()[0]
    model = sharded_copy(plain)
    with torch.no_grad():
        found = in_stages(lambda x: model(sf.with_sharding_constraint(x, NamedSharding(mesh, P("y")))))(x)
        assert_same(found, plain(x))


def test_a_result_refuses_to_be_differentiated_outside():
    model = sharded_copy(stack())
    loss = in_stages(lambda x: model(x).sum())(batch()[0])
    with pytest.raises(sf.ShardingError, match="Call backward inside"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": "z"}, "no axis 'z'"),
        ({"stages": ("x",)}, "name of one axis"),
        ({"stages": None, "schedule": "gpipe"}, "are for a pipeline"),
        ({"donate_argnums": 0}, "no donate_argnums"),
        ({"out_specs": P("x")}, "other than 'x'"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(sf.ShardingError, match=words):
        in_stages(torch.sin, **options)


def test_callbacks_run_once_and_in_order_on_every_rank(anywhere):
    def run():
        seen = []

        def watched(weights, x):
            total = ((x @ weights[0]).tanh() @ weights[1]).sum()
            for value in (total, x, weights[1], weights[0]):
                sf.debug.callback(seen.append, value)
            return total

        weights, x = [randn(6, 6), randn(6, 6, seed=1)], randn(24, 6)
        in_stages(watched)(weights, x)
        assert_same(seen, [((x @ weights[0]).tanh() @ weights[1]).sum(), x, weights[1], weights[0]])

    anywhere(run)


def test_a_weight_that_cannot_move_to_its_stage_is_copied_with_a_warning():
    model = stack(2)
    plain, view = copy.deepcopy(model), model[2].weight.T
    with pytest.warns(sf.ShardingWarning, match="can't move to its stage"):
        assert_trains_alike(plain, model, steps=1)
    assert_same(view, plain[2].weight.T)


def test_an_op_without_a_rule_in_every_layer_runs_whole_across_the_stages():
    @torch.library.custom_op("test_stages::squash", mutates_args=())
    def squash(x: torch.Tensor) -> torch.Tensor:
        return x.tanh()

    squash.register_fake(torch.empty_like)

    def layers(weights, x):
        for w in weights:
            x = squash(x @ w)
        return x.sum()

    args, mesh = ([randn(4, 4, seed=at) for at in range(4)], randn(8, 4)), sf.make_mesh(2, "x")
    with pytest.warns(sf.ShardingWarning, match="runs whole, not in 4 microbatches: .*squash"):
        assert_same(in_stages(layers, mesh=mesh, in_specs=P())(*args), layers(*args))


@pytest.mark.filterwarnings("ignore::shardfn.ShardingWarning")
def test_a_scan_may_carry_a_sum_over_the_batch():
    def pooled(w, x):
        h = (x @ w[1]).tanh()
        _, totals = sf.scan(lambda total, _: (total * 0.5 + (h @ w[0]).tanh().sum(0), total), w[0][0], length=2)
        h = h + totals.sum(0) / 40
        return (sf.scan(lambda h, _: ((h @ w[0]).tanh(), None), h, length=2)[0] @ w[1]).sin().sum()

    args, step = ([randn(4, 4), randn(4, 4, seed=1)], randn(42, 4)), torch.func.grad_and_value(pooled)
    assert_same(in_stages(step, microbatches=2, in_specs=P())(*args), step(*args))
