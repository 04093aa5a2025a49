"""What was saved comes back, or the load says why not."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import assert_same, mesh_2x3, randn
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardfn as sf
from shardfn import P
from shardfn.checkpoint import per_rank
from shardfn.checkpoint.source import Source
from shardfn.checkpoint.team import Team

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=["folder", "one.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_none_takes_what_was_saved_also_at_the_root_and_in_a_sequence(mesh, path):
    pair = (randn(5), 3)
    for tree, like in [
        ({"pair": pair, 4: "a"}, None),
        ({"value": 2}, None),
        (randn(3), None),
        (pair, (None, None)),
        ((1, 2), (None, None)),
        ({"pair": pair}, {"pair": (None, 0)}),
    ]:
        sf.save(tree, path)
        back = sf.load(path, like)
        assert type(back) is type(tree)
        assert repr(back) == repr(tree)


def test_dcp_says_why_it_cannot_fill_a_view(mesh, tmp_path):
    x = sf.device_put(randn(5, 5), P("x"))
    sf.save({"x": x}, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="it is a view"):
        dcp.load({"x": x.t()}, checkpoint_id=tmp_path)


def layers():
    model = nn.Sequential(nn.Linear(5, 5, bias=False), nn.Linear(5, 5, bias=False), nn.Linear(5, 7)).double()
    return sf.shard_module(model, {"*.weight": P("y")})


def step(model, optimizer):
    optimizer.zero_grad()
    model(randn(3, 5)).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("saved", "new"),
    [
        (torch.arange(4), None),
        (None, torch.arange(4)),
        (torch.arange(4), torch.empty(0)),
        ([randn(2), randn(3)], []),
        ([randn(2)], [randn(2), randn(2)]),
        ({3: randn(2), "3.5": (randn(1), {}), (1, "a"): 2}, {}),
        ({}, {"gone": 1}),
        (collections.deque([randn(2)], 4), collections.deque(maxlen=4)),
        (collections.deque([randn(2)], 4), None),
        (collections.deque([0.5, (1, 2)], 4), collections.deque([0.0], 4)),
        (collections.deque([0.5], 4), None),
        ((3, (1, 2), None), None),
        ([(1, 0.5), torch.Size([2])], []),
    ],
)
def test_an_object_gets_the_state_that_was_saved_whatever_it_has_now(path, saved, new):
    sf.save(Holder({"entry": saved}), path)
    back = sf.load(path, Holder({"entry": new})).state["entry"]
    assert repr(back) == repr(saved)


def test_keys_that_json_would_turn_into_strings_are_refused(tmp_path):
    progress = dataclasses.make_dataclass("Progress", ["seen"])({3: 1})
    with pytest.raises(sf.ShardingError, match="Save to a folder"):
        sf.save({"progress": progress}, tmp_path / "one.safetensors")


def test_a_sharded_entry_that_has_grown_keeps_its_spec(mesh, path):
    sf.save(Holder({"buffer": randn(7, 2)}), path)
    back = sf.load(path, Holder({"buffer": sf.device_put(randn(1, 2), P("y"))})).state["buffer"]
    assert back.spec == P("y")
    assert_same(back, randn(7, 2))


def test_an_objects_parameters_stay_parameters_and_stay_with_their_optimiser(path):
    def build(values):
        state = {"stepped": nn.Parameter(values.clone()), "other": nn.Parameter(values.clone())}
        return {"holder": Holder(state), "optimizer": torch.optim.SGD([state["stepped"]])}

    sf.save(build(randn(3)), path)
    run = sf.load(path, build(randn(3, seed=1)))
    state = run["holder"].state
    assert state["stepped"] is run["optimizer"].param_groups[0]["params"][0]
    assert isinstance(state["other"], nn.Parameter) and state["other"].requires_grad
    assert_same(list(state.values()), [randn(3)] * 2)


def test_a_structure_that_a_file_does_not_tell_is_not_guessed(tmp_path):
    dcp.save({"thing": {"list": [randn(2)], "table": {3: randn(2)}}}, checkpoint_id=tmp_path)
    with pytest.raises(sf.ShardingError, match=r"key 3 of 'thing.table' was a number or a string"):
        sf.load(tmp_path, {"thing": Holder({"list": None, "table": {}})})
    back = sf.load(tmp_path, {"thing": Holder({"list": None, "table": {3: None}})})["thing"]
    assert_same(back.state, {"list": [randn(2)], "table": {3: randn(2)}})


class Factored(torch.optim.Optimizer):
    """It has nested state for each weight, state of no weight, and an entry beside the usual two."""

    def __init__(self, params):
        super().__init__(params, {})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["shared"]["total"] = self.state["shared"].get("total", 0) + self.calls
        for p in self.param_groups[0]["params"]:
            whole, (norm,) = self.state[p].get("factors", (0.0, [1.0]))
            self.state[p]["factors"] = whole, (norm,) = whole + p.grad, [norm + p.grad.square().sum(0)]
            p.sub_(whole / norm, alpha=0.1 / self.state["shared"]["total"])

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]
        super().load_state_dict(saved)


@pytest.mark.parametrize("kind", [Factored, torch.optim.Adafactor])
def test_any_optimiser_resumes(mesh, path, kind):
    old, new = ({"model": model, "optimizer": kind(model.parameters())} for model in (layers(), layers()))
    step(**old)
    sf.save(old, path)
    sf.load(path, new)
    step(**old)
    step(**new)
    assert_same(new["model"].state_dict(), sf.device_get(old["model"].state_dict()))


def test_moments_follow_the_names_of_their_parameters(mesh, path):
    named = list((model := layers()).named_parameters())
    step(model, old := torch.optim.Adam(named))
    sf.save(old, path)
    new = sf.load(path, torch.optim.Adam(named[::-1]))
    assert new.param_groups[0]["param_names"][0] == "2.bias"
    assert_same([new.state[p] for _, p in named], sf.device_get([old.state[p] for _, p in named]))
    with pytest.raises(sf.ShardingError, match=r"with '0.weight', and has 'other' in its place"):
        sf.load(path, torch.optim.Adam([("other", named[0][1]), *named[1:]]))


@pytest.mark.parametrize(
    ("order", "with_model", "message"),
    [
        ([1, 0, 2, 3], True, r"'model.0.weight' at position 0, and has it at 1"),
        ([0, 1, 3, 2], False, r"shape \(7, 5\) for 'model.2.weight', but .* has \(7,\)"),
        ([0, 1, 2], False, "with 4 parameters, and has 3"),
    ],
)
def test_unnamed_parameters_in_another_order_are_refused(mesh, path, order, with_model, message):
    weights = list((model := layers()).parameters())
    step(model, old := torch.optim.Adam(weights))
    sf.save({"model": model, "optimizer": old}, path)
    new = torch.optim.Adam([weights[at] for at in order])
    with pytest.raises(sf.ShardingError, match=message):
        sf.load(path, {"optimizer": new} | ({"model": model} if with_model else {}))
    assert not new.state


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_parameters_beside_their_optimiser_stay_those_that_it_steps(mesh, path, device):
    def build(values):
        params = {"w": nn.Parameter(sf.device_put(values, P("y"))), "plain": nn.Parameter(values.clone())}
        return {"params": params, "optimizer": torch.optim.SGD(params.values(), 1.0)}

    sf.save(build(randn(5)), path)
    run = sf.load(path, build(randn(5, seed=1).to(device)))
    sum(weight.sum() for weight in run["params"].values()).backward()
    run["optimizer"].step()
    assert_same(run["params"], {"w": randn(5) - 1, "plain": randn(5) - 1})


def test_each_rank_gets_its_own_values_back_and_other_ranks_must_choose(ranks, path):
    def own(rank):
        order = [None, torch.arange(rank), [randn(1)] * rank][rank % 3]
        return {"rng": randn(2, seed=rank), "position": rank // 5, "reader": Holder({"order": order}), "same": 7}

    def shown(tree):
        return repr(tree | {"reader": tree["reader"].state})

    def run():
        with mesh_2x3():
            sf.save(own(sf.process_index()), path)
            assert shown(sf.load(path, own(0))) == shown(own(sf.process_index()))

    ranks(run)
    assert sf.load(path, {"same": 0}) == {"same": 7}
    for name in ("rng", "position", "reader"):
        with pytest.raises(sf.ShardingError, match=rf"'{name}.*differed between the 6 ranks.*rank=0"):
            sf.load(path, {name: own(0)[name]})
    assert shown(sf.load(path, own(0), rank=5)) == shown(own(5))
    with pytest.raises(sf.ShardingError, match="rank=6"):
        sf.load(path, own(0), rank=6)


@pytest.mark.parametrize("name", ["", "other"])
def test_a_ranks_own_values_follow_the_part_of_a_checkpoint_that_is_taken(name):
    tensors = {"model.mean": "of rank 0", "shardfn_ranks.1.model.mean": "of rank 1", "shardfn_ranks.1.rng": "unasked"}
    source = Source(tensors, {}, [], outline={"shardfn_ranks": {"count": 2}}).moved("model", name)
    seen = per_rank.seen_by(source, Team("load", "load", None), rank=1)
    assert seen.tensors == {f"{name}.mean".lstrip("."): "of rank 1"}


def test_optimiser_state_that_cannot_be_split_is_warned_of_once(mesh):
    class Quantised(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                self.state[p].setdefault("moment", TwoTensor(torch.zeros(p.shape), torch.zeros(p.shape)))

    optimizer = Quantised(copy.deepcopy(layers()).parameters())
    with pytest.warns(sf.ShardingWarning, match="keeps 3 tensors of its state whole.*TwoTensor"):
        optimizer.step()
    optimizer.step()
