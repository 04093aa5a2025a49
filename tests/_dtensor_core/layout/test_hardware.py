import io
import pickle
from types import SimpleNamespace

import attrs
import pytest
import torch
from planning import meta
from torch import nn

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.layout.hardware import PRESETS
from shardfn._dtensor_core.runtime.ranks import world
from shardfn.doctor.hardware import measure
from shardfn.mesh import _rebuild_mesh, machine_hardware, mesh_as_data, mesh_from_data, own_device

H100 = sf.Hardware.preset("H100")


def links(mesh):
    return [(axis.bandwidth, axis.latency) for axis in mesh.axes]


def test_an_axis_that_crosses_nodes_has_the_link_between_them():
    within, between = H100.within_node, H100.between_nodes
    assert links(sf.AbstractMesh((4, 2, 4), ("a", "b", "c"))) == [between, within, within]
    assert links(sf.AbstractMesh((4, 3), ("a", "b"))) == [between, between]  # ranks 6, 7 and 8 are a group
    pairs = H100.replace(devices_per_node=2)
    assert links(sf.Mesh([[0, 2], [1, 3]], ("a", "b"), hardware=pairs)) == [within, between]
    assert links(sf.make_mesh((2, 2), ("a", "b"), hardware=pairs, links={"a": 1e6})) == [(1e6, between[1]), within]


@pytest.mark.parametrize("name", PRESETS)
def test_hardware_prints_as_the_python_that_makes_it(name):
    hardware = sf.make_mesh(2, "x", hardware=name).hardware
    assert eval(repr(hardware), vars(sf)) == hardware == pickle.loads(pickle.dumps(hardware))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sf.make_mesh(2, "x", hardware="h100"), "Did you mean 'H100'"),
        (lambda: sf.AbstractMesh(2, "x", hardware=None), "must be a Hardware or one of"),
        (lambda: sf.AbstractMesh((2, -1), ("x", "y")), "Write the size out"),
        (lambda: H100.replace(memory=-1), "memory must be"),
        (lambda: H100.replace(float16_flops=float("nan")), "float16_flops must be"),
        (lambda: H100.replace(matmul_share=0), "matmul_share must be"),
        (lambda: H100.replace(drift=-1), "drift must be"),
        (lambda: H100.replace(overlap=2), "from 0 to 1"),
        (lambda: H100.replace(within_node=5e9), "latency"),
        (lambda: H100.replace(memmory=1), "Did you mean 'memory'"),
    ],
)
def test_bad_hardware_is_refused(make, words):
    with pytest.raises(sf.ShardingError, match=words):
        make()


def hardware_of(monkeypatch, card):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name=card, total_memory=5e10))
    return machine_hardware("cuda", warns=True)


@pytest.mark.parametrize(
    ("card", "preset"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe"),
        ("NVIDIA A100-PCIE-40GB", "A100-PCIe-40GB"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA H800", "H800"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H200", "H200"),
        ("Ascend910B3", "910B"),
    ],
)
def test_a_known_card_gets_its_preset_and_its_own_memory(monkeypatch, card, preset):
    assert hardware_of(monkeypatch, card) == sf.Hardware.preset(preset).replace(memory=5e10)


@pytest.mark.parametrize(
    "card", ["L40", "A10G", "GH200 480GB", "H100 NVL", "H800 PCIe", "RTX 4090 Laptop GPU", "H100 MIG 1g.10gb"]
)
def test_a_card_without_a_preset_is_told_whose_figures_it_gets(monkeypatch, card):
    with pytest.warns(sf.ShardingWarning, match=f"NVIDIA {card}.*'A100'.*doctor"):
        assert hardware_of(monkeypatch, f"NVIDIA {card}").memory == 5e10
    monkeypatch.setattr(world, "usable_device_type", str)
    with pytest.warns(sf.ShardingWarning, match="no preset describes"):
        own_device.__wrapped__("cuda", ("x",))


def test_measured_hardware_has_this_machines_rates_and_keeps_the_links_that_no_ranks_cross():
    absurd = H100.replace(float32_flops=1.0, memory_bandwidth=1.0)
    measured = measure(sf.make_mesh(2, "x", device_type="cpu", hardware=absurd))
    assert measured.float32_flops > 1e8 < measured.memory_bandwidth and measured.within_node == H100.within_node
    assert measured.matmul_share == measured.memory_share == 1 and measured.attention_share != H100.attention_share


def test_pickles_keep_the_hardware_and_the_links():
    mesh = sf.make_mesh((2, 3), ("x", "y"), hardware=H100.replace(devices_per_node=3), links={"y": (1e9, 0)})
    torch.save(sf.device_put(torch.ones(6), sf.NamedSharding(mesh, P("y"))), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).mesh == mesh
    abstract = sf.AbstractMesh((16, 8), ("x", "y"), hardware="A100")
    assert pickle.loads(pickle.dumps((mesh, abstract))) == (mesh, abstract)


@pytest.mark.parametrize("links", [{}, {"y": H100.between_nodes}, {"y": {"latency": 1e-3}}])
def test_pickles_keep_whose_link_an_axis_has(links):
    mesh = sf.AbstractMesh((4, 3), ("x", "y"), links=links)
    row = mesh.select(x=0)  # it has the link between nodes, which only other rows cross
    assert pickle.loads(pickle.dumps((mesh, row))) == (mesh, row)


@pytest.mark.parametrize("name", ["cpu", "A100", "H200"])
def test_a_preset_stored_without_its_shares_equals_todays(name):
    today = sf.Hardware.preset(name).replace(devices_per_node=4)
    stored = {field.name: getattr(today, field.name) for field in attrs.fields(sf.Hardware)[:12]}
    loaded = object.__new__(sf.Hardware)
    loaded.__setstate__(stored)
    assert loaded == today and hash(loaded) == hash(today)
    mesh = sf.AbstractMesh(8, "x", hardware=today)
    assert mesh_from_data(mesh_as_data(mesh) | {"hardware": stored}) == mesh
    loaded.__setstate__(measured := stored | {"float32_flops": 1e12})
    assert loaded == sf.Hardware(**measured) and loaded.matmul_share == loaded.link_share == 1


def test_a_mesh_stored_by_the_first_release_equals_todays():
    stored = _rebuild_mesh([[0, 1]], ("x", "y"), "cpu", None, {"x": (2e9, 1e-5), "y": (3e8, 1e-3)})
    assert stored == sf.make_mesh((1, 2), ("x", "y"), device_type="cpu", links={"y": (3e8, 1e-3)})


def planned_for_a_cluster():
    mesh = sf.AbstractMesh((4096, 8), ("data", "model"))
    with torch.device("meta"):
        model = nn.Linear(8192, 4096, bias=False)
    sf.shard_module(model, {"weight": P("model", "data")}, mesh)
    plan = sf.shard(lambda x: model(x).square().mean(), mesh=mesh, in_specs=P("data")).plan(meta(1 << 24, 8192))
    return model.weight.is_meta, model.weight.spec, round(plan.bytes_sent / (2 * model.weight.nbytes / 8), 2)


def test_an_abstract_mesh_plans_a_meta_module_under_any_launcher(anywhere):
    assert set(anywhere(planned_for_a_cluster)) == {(True, P("model", "data"), 1.0)}


@pytest.mark.parametrize(
    "run",
    [
        lambda x: sf.shard(torch.sin, in_specs=P("x"))(x),
        lambda x: sf.shard(lambda: torch.ones(4))(),
        lambda x: sf.shard_map(torch.sin, in_specs=P("x"), out_specs=P("x"))(x),
        lambda x: sf.device_put(x, P("x")),
        lambda x: sf.from_local(x, P("x")),
        lambda x: sf.shard_module(nn.Linear(4, 4), {"weight": P("x")}),
    ],
)
def test_running_on_an_abstract_mesh_is_refused(run):
    with sf.AbstractMesh(4, "x"), pytest.raises(sf.ShardingError, match=r"AbstractMesh\(x=4\) has none"):
        run(torch.ones(8))


def test_the_default_limit_is_the_hardwares_memory_less_the_headroom():
    negate = sf.shard(torch.neg, mesh=sf.AbstractMesh(1, "x"))
    assert negate.plan(meta(33 * 10**9, dtype=torch.int8)).peak_bytes == 66e9
    with pytest.raises(sf.ShardingError, match="memory_limit=68,000,000,000"):
        negate.plan(meta(35 * 10**9, dtype=torch.int8))
