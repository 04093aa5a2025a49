"""What a guard skips or keeps, to be quick, hides no change."""

import collections
import gc
import inspect
import sys
import types
import weakref

import pytest
import torch
from harness import assert_same, randn
from torch import nn

import shardfn as sf
from shardfn._dtensor_core.guards import guard
from shardfn._dtensor_core.host import dict_versions


@pytest.fixture(params=["with versions", "without"])
def versions(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(guard, "version_reader", lambda: lambda held: object())


def settings_class():
    class Box:
        value = 1.0

    class Other:
        value = 7.0

    class Settings:
        a, b, c, d = 1.0, 1.0, 1.0, 1.0
        table, box, other = {"rates": (1.0, [1.0])}, Box(), Other

        @classmethod
        def scale(cls, gain=1.0):
            first, (second,) = dict(cls.table)["rates"]
            return gain * first * second * cls.box.value * cls.a * cls.b * cls.c * cls.d * getattr(cls, "extra", 1.0)

    return Settings


CLASS_CHANGES = {
    "a number": lambda cls: setattr(cls, "c", 2.0),
    "a new name": lambda cls: setattr(cls, "extra", 2.0),
    "an entry of a kept dict": lambda cls: cls.table.update(rates=(2.0, [1.0])),
    "an item of a list in it": lambda cls: cls.table["rates"][1].__setitem__(0, 2.0),
    "an attribute of a kept instance": lambda cls: setattr(cls.box, "value", 2.0),
    "its class": lambda cls: setattr(cls.box, "__class__", cls.other),
    "a default": lambda cls: setattr(cls.scale.__func__, "__defaults__", (2.0,)),
    "a method's code": lambda cls: setattr(cls.scale.__func__, "__code__", (lambda cls, gain: 2.0).__code__),
}


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize("change", CLASS_CHANGES)
def test_a_change_beneath_a_class_is_seen(mesh, traces, versions, change, is_replaced):
    cls, x = settings_class(), randn(3)
    f = sf.shard(lambda x: x * cls.scale(), fullgraph=True)
    assert_same([f(x), f(x), f(x)], [x] * 3)
    if is_replaced:
        cls.table, cls.box = {"rates": (1.0, [1.0])}, type(cls.box)()
        assert_same([f(x), f(x)], [x] * 2)
    assert len(traces) == 1
    CLASS_CHANGES[change](cls)
    assert cls.scale() != 1
    assert_same(f(x), x * cls.scale())


def test_an_empty_dict_that_is_filled_at_once_is_seen(mesh):
    given, x = {}, randn(3)
    f = sf.shard(lambda x: x * given.get("a", 1) * given.get("b", 1) * given.get("c", 1) * given.get("d", 1))
    assert_same([f(x), f(x), f(x)], [x] * 3)
    given.update({"d": 2})
    assert_same(f(x), x * 2)


def test_a_hook_in_a_table_that_has_replaced_another_is_seen(mesh, traces, versions):
    layer, x = nn.Identity(), randn(3)
    f = sf.shard(layer, fullgraph=True)
    assert_same([f(x), f(x)], [x] * 2)
    layer._forward_hooks = collections.OrderedDict()
    assert_same(f(x), x)
    assert len(traces) == 1
    layer.register_forward_hook(lambda module, args, out: -out)
    assert_same(f(x), -x)


def test_a_tensor_that_leaves_a_class_is_freed(mesh):
    cls = settings_class()
    cls.table = {"weights": [randn(3)]}
    f = sf.shard(lambda x: x * cls.a * cls.b * cls.c * cls.d * dict(cls.table)["weights"][0], fullgraph=True)
    assert_same([f(randn(3)), f(randn(3))], [randn(3) ** 2] * 2)
    alive, cls.table = weakref.ref(cls.table["weights"][0]), None
    gc.collect()
    assert alive() is None


def test_the_sign_of_a_zero_in_a_long_list_is_seen(mesh):
    numbers = [0.0] * 20
    f = sf.shard(lambda x: 1 / (x * numbers[-1]), fullgraph=True)
    f(torch.ones(1))
    numbers[-1] = -0.0
    assert f(torch.ones(1)).item() == -torch.inf


def test_versions_are_used_only_if_they_see_every_write():
    assert dict_versions._sees_all_writes(dict_versions.version_reader())
    assert dict_versions.version_reader()(held := {"a": 1}) == dict_versions.version_reader()(held)
    assert not dict_versions._sees_all_writes(lambda held: (id(held), len(held)))


def test_of_a_module_that_is_passed_on_only_what_is_read_counts(mesh, traces):
    package, inner, x = types.ModuleType("package"), types.ModuleType("package.inner"), randn(3)
    package.inner, package.steps, inner.scale, inner.steps = inner, 0, 2.0, 0
    f = sf.shard(lambda x: x * getattr(getattr(package, "INNER".lower()), "SCALE".lower()), fullgraph=True)
    for package.steps in range(3):
        inner.steps += 1
        assert_same(f(x), x * 2)
    assert len(traces) == 1 and type(package) is type(inner) is types.ModuleType
    inner.scale = 3.0
    assert_same(f(x), x * 3)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: types.ModuleType("settings"), inspect.getattr_static),
        (lambda: types.ModuleType("settings"), lambda held, name: object.__getattribute__(held, name)),
        (nn.Identity, inspect.getattr_static),
    ],
)
def test_a_read_that_goes_past_the_hooks_is_guarded(mesh, make, read):
    settings, x = make(), randn(3)
    f = sf.shard(lambda x: x * read(settings, "scale"), fullgraph=True)
    for settings.scale in (2.0, 2.0, 3.0):
        assert_same(f(x), x * settings.scale)


def test_an_iterator_that_such_a_read_leaves_alone_does_not_end_the_trace(mesh):
    settings, x = types.ModuleType("settings"), randn(3)
    settings.scale, settings.serial_numbers = 2.0, iter(range(3))
    f = sf.shard(lambda x: x * object.__getattribute__(settings, "scale"), fullgraph=True)
    assert_same(f(x), x * 2)


@pytest.mark.parametrize("kind", [lambda method: method, staticmethod, classmethod])
@pytest.mark.parametrize("marks", [{}, {"_gain": 2.0}])
def test_a_mark_on_a_method_that_never_runs_is_guarded(mesh, kind, marks):
    def idle():
        pass

    vars(idle).update(marks)
    cls, x = type("Marked", (), {"idle": kind(idle)}), randn(3)
    f = sf.shard(lambda x: x * getattr(cls.idle, "_gain", 2.0), fullgraph=True)
    assert_same([f(x), f(x)], [x * 2] * 2)
    idle._gain = 3.0
    assert_same(f(x), x * 3)


def test_a_mark_on_a_method_that_is_found_by_a_computed_name_is_guarded(mesh):
    class Marked:
        def idle(self):
            pass

    x, name = randn(3), "eldi"
    f = sf.shard(lambda x: x * getattr(getattr(Marked, name[::-1]), "_gain", 2.0), fullgraph=True)
    assert_same([f(x), f(x)], [x * 2] * 2)
    Marked.idle._gain = 3.0
    assert_same(f(x), x * 3)


def test_a_mark_on_a_librarys_method_is_guarded(mesh, monkeypatch):
    x = randn(3)
    f = sf.shard(lambda x: x * getattr(nn.Linear.extra_repr, "_gain", 2.0), fullgraph=True)
    assert_same([f(x), f(x)], [x * 2] * 2)
    monkeypatch.setattr(nn.Linear.extra_repr, "_gain", 3.0, raising=False)
    assert_same(f(x), x * 3)


@pytest.mark.parametrize("levels", [1, 2])
def test_new_bases_of_a_class_are_noticed(mesh, levels):
    double, triple = (type("Base", (), {"gain": gain}) for gain in (2.0, 3.0))
    changed = type("Changed", (double,), {})
    settings, x = (changed if levels == 1 else type("Below", (changed,), {}))(), randn(3)
    f = sf.shard(lambda x: x * settings.gain, fullgraph=True)
    assert_same([f(x), f(x)], [x * 2] * 2)
    changed.__bases__ = (triple,)
    assert_same(f(x), x * 3)


def test_a_module_that_the_function_is_first_to_import_is_guarded(mesh, tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text(
        "class Box: pass\nbox = Box()\nbox.gain = 1.0\nscale = 2.0\ndef __getattr__(name): return scale\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def step(x):
        import late_settings

        gc.collect(0)
        passed = [late_settings][0]
        return x * passed.lazy * passed.box.gain

    try:
        f, x = sf.shard(step, fullgraph=True), randn(3)
        assert_same(f(x), x * 2)
        sys.modules["late_settings"].box.gain = 5.0
        assert_same(f(x), x * 10)
        sys.modules["late_settings"].scale = 3.0
        assert_same(f(x), x * 15)
    finally:
        del sys.modules["late_settings"]
