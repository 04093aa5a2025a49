import collections
import copy
import dataclasses
import fnmatch
import io
import pickle
import pickletools
import weakref
from pathlib import Path

import pytest
import torch
from harness import assert_same, mesh_2x3, randn
from torch import nn

import shardfn as sf
from shardfn import P

RULES = {"head.weight": P("y", "x"), "mix.*": P("y"), "norm.running_mean": P("x")}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(11, 5), nn.Linear(5, 5), nn.BatchNorm1d(5)
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.mix(self.embed(ids))))


IDS = torch.tensor([3, 1, 4, 1, 5, 9, 2])


def twins():
    plain = Model()
    return plain, sf.shard_module(copy.deepcopy(plain), RULES)


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_the_first_pattern_wins_and_the_rest_is_replicated():
    tree = {"layers": [{"w": randn(2), "b": randn(2)}, {"w": randn(2)}], "scale": randn()}
    specs = sf.match_specs(tree, {"layers.1.*": P("y"), "*.w": P("x")})
    assert specs == {"layers": [{"w": P("x"), "b": P()}, {"w": P("y")}], "scale": P()}


def test_a_tied_weight_matches_under_any_name():
    model = Model()
    assert sf.match_specs(model, {"head.*": P("y")})["embed.weight"] == P("y")
    specs = sf.match_specs(model.state_dict(), {"head.*": P("y"), "embed.*": P("x")})
    assert specs["embed.weight"] == specs["head.weight"] == P("y")


def test_a_modules_specs_have_its_parameters_and_the_buffers_asked_for():
    names = list(dict(Model().named_parameters()))
    assert list(sf.match_specs(Model(), {"*": P("x")})) == names
    assert list(sf.match_specs(Model(), RULES)) == [*names, "norm.running_mean"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"mix.wieght": P("x")}, r"'mix.wieght' matches none.*Did you mean 'mix.weight'"),
        ({"embed.*": P("x"), "mix.*": P("x", "y")}, r"mix.bias \(matched by 'mix.\*'\) has shape \(5,\)"),
        ({"mix.*": P("z")}, "no axis 'z'"),
        ({"mix.*": ("x", None)}, "Write a spec"),
        ([P("x")], "rules must map"),
    ],
)
def test_bad_rules_are_named_and_change_nothing(mesh, rules, message):
    model = Model()
    with pytest.raises(sf.ShardingError, match=message):
        sf.shard_module(model, rules)
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_shard_module_keeps_ties_flags_and_values(mesh):
    plain = Model()
    plain.mix.bias.requires_grad_(False)
    model = sf.shard_module(copy.deepcopy(plain), RULES)
    assert model.head.weight is model.embed.weight
    assert isinstance(model.mix.weight, nn.Parameter)
    assert not model.mix.bias.requires_grad
    assert (model.embed.weight.spec, model.norm.running_mean.spec, model.norm.weight.spec) == (P("y", "x"), P("x"), P())
    assert_same(model(IDS), plain(IDS))
    assert_same(model.state_dict(), plain.state_dict())


def test_parameters_that_share_their_memory_go_on_sharing_it(mesh):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    model[1].weight.data = model[0].weight.data
    sf.shard_module(model, {"1.weight": P("y")})
    nn.init.ones_(model[0].weight)
    assert model[0].weight.spec == P("y")
    assert_same(model[1].weight.detach(), torch.ones(5, 5))


def test_an_optimiser_hooks_and_gradients_from_before_sharding_still_count(mesh):
    plain, model = Model(), Model()
    model.load_state_dict(plain.state_dict())
    for each in (plain, model):
        each.mix.weight.register_hook(lambda grad: 2 * grad)
        each(IDS).square().sum().backward()
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (plain, model)]

    sf.shard_module(model, RULES)
    for each, optimiser in zip((plain, model), optimisers):
        each(IDS).square().sum().backward()
        optimiser.step()

    assert model.mix.weight.grad.spec == P("y")
    assert_same(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("hold", [lambda model: model(IDS), lambda model: model.mix.weight[0]], ids=["graph", "view"])
def test_an_earlier_optimiser_trains_weights_that_something_else_refers_to(mesh, hold):
    plain, model = Model(), Model()
    model.load_state_dict(plain.state_dict())
    optimisers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (plain, model)]
    (_, held), reference = map(hold, (plain, model)), weakref.ref(model.head.weight)

    sf.shard_module(model, RULES)
    for each, optimiser in zip((plain, model), optimisers):
        each(IDS).square().sum().backward()
        optimiser.step()

    assert_same(dict(model.named_parameters()), dict(plain.named_parameters()), rtol=1e-4, atol=1e-4)
    assert reference() is model.head.weight
    with pytest.raises(sf.ShardingError, match="before it was sharded"):
        held.sum().backward()


def test_a_sharded_module_can_be_sharded_again(mesh):
    plain, model = twins()
    model(IDS).sum().backward()
    sf.shard_module(model, {"mix.weight": P(None, "z")}, sf.make_mesh(4, "z"))
    model(IDS).sum().backward()
    assert model.mix.weight.grad.sharding == sf.NamedSharding(sf.make_mesh(4, "z"), P(None, "z"))
    assert_same(model(IDS), plain(IDS))


@pytest.mark.parametrize("assign", [False, True], ids=["to_empty", "assign"])
def test_a_meta_module_stays_meta_and_tied_until_it_is_filled(mesh, assign):
    plain, source = twins()
    with torch.device("meta"):
        model = Model()
    sf.shard_module(model, RULES)
    assert all(p.is_meta for p in model.parameters())

    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict((source if assign else plain).state_dict(), assign=assign)

    assert model.head.weight is model.embed.weight
    assert model.head.weight.spec == P("y", "x")
    assert vars(model).keys() == vars(plain).keys()
    assert_same(model(IDS), plain(IDS))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_plain_weights_that_are_assigned_take_the_sharding_and_share_memory_as_they_did(mesh, device):
    plain = Model()
    with torch.device(device):
        model = sf.shard_module(Model(), RULES)
    model.mix.load_state_dict(plain.mix.state_dict(), assign=True)
    assert model.mix.weight.spec == P("y")
    model.load_state_dict(plain.state_dict(), assign=True)
    assert (model.head.weight.spec, model.norm.running_mean.spec) == (P("y", "x"), P("x"))
    for each in (plain, model):
        nn.init.ones_(each.embed.weight)
    assert_same(model.state_dict(), plain.state_dict())


def test_to_dtype_converts_blocks_and_gradients(mesh):
    plain, model = twins()
    for each in (plain, model):
        each(IDS).square().sum().backward()
        each.to(torch.float64)
        each(IDS).square().sum().backward()
    assert {shard.data.dtype for p in model.parameters() for shard in p.addressable_shards} == {torch.float64}
    assert model.mix.weight.spec == model.mix.weight.grad.spec == P("y")
    assert_same(model.embed.weight.grad, plain.embed.weight.grad, rtol=1e-4, atol=1e-4)


def test_assigning_data_keeps_the_sharding_of_the_parameter(mesh):
    _, model = twins()
    model.mix.weight.data = new = randn(5, 5, dtype=torch.float32)
    model.mix.weight.data.mul_(2)
    assert model.mix.weight.spec == P("y")
    assert_same(model.mix.weight.detach(), 2 * new)


def test_a_plain_parameter_refuses_sharded_data(mesh):
    p = nn.Parameter(torch.ones(5))
    with pytest.raises(sf.ShardingError, match="Use shard_module"):
        p.data = sf.device_put(p.data, P("x"))
    assert_same(p.detach(), torch.ones(5))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, weights_only=False)]
)
def test_a_copy_of_a_module_is_tied_sharded_and_independent(mesh, clone):
    plain = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    plain[1].weight = plain[0].weight
    model = sf.shard_module(copy.deepcopy(plain), {"*.weight": P("y", "x")})
    twin = clone(model)
    nn.init.zeros_(model[0].weight)
    assert twin[0].weight is twin[1].weight
    assert isinstance(twin[0].weight, nn.Parameter)
    assert (twin[0].weight.sharding, twin[0].weight.requires_grad) == (model[0].weight.sharding, True)
    assert_same(twin.state_dict(), plain.state_dict())


def test_torch_load_takes_any_layout_without_trusting_the_file(anywhere):
    def run():
        with mesh_2x3():
            x = sf.device_put(randn(5, 7), P("x", "y"))
            tree = {"x": x, "merged": x.flatten(), "pending": x.sum(1), "view": x.t(), "scalar": x.max()}
            with sf.count_collectives(limit=0), sf.per_rank_pickles():
                back = through_a_file(tree, weights_only=True)
            assert [t.spec for t in back.values()] == [t.spec for t in tree.values()]
            assert_same(back, sf.device_get(tree))

    anywhere(run)


def test_a_pickle_names_one_public_function_of_ours(mesh):
    data = pickle.dumps(sf.device_put(randn(5, 7), P("x", "y")), protocol=2)
    named = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL" and "shardfn" in arg}
    assert named == {"shardfn restore_tensor"}


def test_a_file_from_the_first_release_still_opens():
    x = torch.load(Path(__file__).with_name("format_1.pt"))
    assert x.sharding == sf.NamedSharding(mesh_2x3(), P("y", "x"))
    assert_same(x, torch.arange(20.0).view(4, 5))


def test_another_ranks_pickle_is_refused(ranks):
    def run():
        with sf.per_rank_pickles():
            return pickle.dumps(sf.device_put(randn(5, 7), sf.NamedSharding(mesh_2x3(), P("x"))))

    pickles = ranks(run)
    with pytest.raises(sf.ShardingError, match=r"lacks the block.*shardfn.save"):
        pickle.loads(pickles[0])


@pytest.mark.parametrize("pattern", ["a.1.*", "*.1.w", "*1*", "a.[1.].w", "a.[!0].?", "a.1[0-9].w", "b[[]", "b[", "*"])
def test_patterns_match_what_fnmatch_does(pattern):
    tree = dict.fromkeys(["a.0.w", "a.1.w", "a.10.w", "a...w", "c.a.1.w", "b["], 0)
    expected = {name: P("x") if fnmatch.fnmatchcase(name, pattern) else P() for name in tree}
    assert sf.match_specs(tree, {pattern: P("x")}) == expected


def test_fields_of_dataclasses_and_named_tuples_match_by_name():
    Pair = collections.namedtuple("Pair", "left right")
    State = dataclasses.make_dataclass("State", ["pair", "table"])
    state = State(Pair(randn(2), randn(2)), collections.UserDict(w=randn(2)))
    specs = sf.match_specs(state, {"pair.right": P("x"), "table.w": P("y")})
    assert specs == State(Pair(P(), P("x")), {"w": P("y")})


def test_a_parameter_keeps_its_class_and_its_gradients_dtype(mesh):
    class Halved(nn.Parameter):
        def half_of_it(self):
            return self / 2

    layer = nn.Linear(5, 7).bfloat16()
    layer.weight = Halved(layer.weight.detach())
    layer.weight.grad_dtype = torch.float32
    sf.shard_module(layer, {"weight": P("y")})
    layer.weight.half_of_it().sum().backward()
    assert isinstance(layer.weight, Halved) and layer.weight.spec == P("y")
    assert_same(layer.weight.grad, torch.full((7, 5), 0.5))


def test_a_weight_with_ops_of_its_own_stays_whole_with_a_warning(mesh):
    class Doubling(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = nn.Parameter.__torch_function__(function, (), args, kwargs or {})
            return 2 * result if function is nn.functional.linear else result

    layer, x = nn.Linear(5, 7), torch.randn(4, 5)
    layer.weight = Doubling(layer.weight.detach())
    expected = layer(x)
    with pytest.warns(sf.ShardingWarning, match=r"weight \(Doubling\), stay whole"):
        sf.shard_module(layer, {"*": P("y")})
    assert_same(layer(sf.device_put(x, P("x"))), expected)


def test_optimiser_state_from_before_sharding_is_sharded_at_the_next_step(mesh):
    plain = nn.Linear(5, 7)
    model = copy.deepcopy(plain)
    optimisers = {each: torch.optim.AdamW(each.parameters(), lr=0.1) for each in (plain, model)}
    for number in range(2):
        for each, optimiser in optimisers.items():
            each(torch.ones(5)).square().sum().backward()
            optimiser.step()
        if number == 0:
            sf.shard_module(model, {"weight": P("y", "x")})
    assert optimisers[model].state[model.weight]["exp_avg_sq"].spec == P("y", "x")
    assert_same(model.state_dict(), plain.state_dict())


def test_an_abstract_mesh_takes_real_buffers_but_no_real_weights():
    model, mesh = Model(), sf.AbstractMesh((2, 3), ("x", "y"))
    with pytest.raises(sf.ShardingError, match=r"embed.weight.*needs devices"):
        sf.shard_module(model, {}, mesh)
    model.to("meta").norm.running_mean = torch.zeros(5)
    sf.shard_module(model, {"mix.*": P("y")}, mesh)
    assert model.mix.weight.spec == P("y") and type(model.norm.running_mean) is torch.Tensor


def test_habits_from_ddp_are_refused(ranks):
    def run():
        with mesh_2x3():
            model, own = sf.shard_module(nn.Linear(5, 7), {"weight": P("y")}), randn(2, 5, seed=sf.process_index())
            with pytest.raises(sf.ShardingError, match=r"the values of kwargs\['input'\]"):
                model(input=own.float())
            model(torch.ones(2, 5))
            with pytest.raises(sf.ShardingError, match=r"the values of args\[0\]"), sf.check_ranks():
                model(own.float())
            with pytest.raises(sf.ShardingError, match="DistributedDataParallel can't be used"):
                nn.parallel.DistributedDataParallel(nn.Sequential(model))
            with pytest.raises(sf.ShardingError, match="DataParallel can't be used"):
                sf.shard_module(nn.DataParallel(nn.Linear(5, 7)), {})

    ranks(run)
