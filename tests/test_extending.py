"""register_rule and check_rule."""

import pytest
import torch
from harness import assert_same, randn, sharded
from torch import Tensor

import shardfn as sf
from shardfn import P
from shardfn._dtensor_core.host.caches import clear_caches
from shardfn._dtensor_core.rules.rule import USER_RULES
from shardfn._dtensor_core.tensor import dispatch
from shardfn.extending import Rule, check_rule, register_rule


@pytest.fixture(autouse=True)
def _forget_rules():
    before = dict(USER_RULES)
    yield
    USER_RULES.clear()
    USER_RULES.update(before)
    clear_caches()
    dispatch.warned.clear()


def custom(fn):
    op = torch.library.custom_op(f"extending::{fn.__name__}", fn, mutates_args=())
    op.register_fake(fn)
    return op


@custom
def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@custom
def running(x: Tensor, dim: int = 1, *, times: float = 1.0) -> Tensor:
    return x.cumsum(dim) * times


@custom
def affine(x: Tensor, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
    return x * (1 if scale is None else scale) + (0 if shift is None else shift)


@custom
def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sum(1), x.square().sum(0)


@custom
def head_sums(x: Tensor, width: int) -> Tensor:
    return x.unflatten(1, (-1, width)).sum(2)


@custom
def total(parts: list[Tensor]) -> Tensor:
    return torch.stack(parts).sum(0)


@custom
def first_three(x: Tensor) -> Tensor:
    return x[:, :3].clone()


@torch.library.custom_op("extending::scale_", mutates_args=["x"])
def scale_(x: Tensor, by: Tensor) -> None:
    x.mul_(by)


library = torch.library.Library("extending", "FRAGMENT")
library.define("gated(Tensor x, *, Tensor gate) -> Tensor")
library.impl("gated", lambda x, *, gate: x * gate, "CPU")  # and no shape function


def silently(fn, driver, mesh, *placed):
    """Check `fn` against one device, and that it sends nothing."""
    args, specs = zip(*placed)
    copies = sf.device_put(tuple(arg.clone() for arg in args), specs)
    with sf.count_collectives() as log:
        result = sharded(fn, driver, mesh, *specs)(*copies)
    assert list(log) == []
    assert_same(result, fn(*args))


@pytest.mark.parametrize(
    "op",
    [product, torch.ops.extending.product, torch.ops.extending.product.default, "extending::product"],
    ids=["custom_op", "packet", "overload", "name"],
)
def test_an_op_can_be_named_in_four_ways(op, mesh):
    register_rule(op, "b m k, b k n -> b m n", summed="k")
    check_rule(op, randn(2, 3, 5), randn(2, 5, 4))
    silently(product, "eager", mesh, (randn(3, 4, 5), P("x", "y")), (randn(3, 5, 2), P("x")))


def test_a_summed_dim_leaves_a_pending_sum(mesh):
    register_rule(product, "m k, k n -> m n", summed="k")
    a, b = randn(4, 7), randn(7, 2)
    result = sharded(product, "eager", mesh, P(None, "y"), P("y"))(a, b)
    assert result.spec == P(unreduced={"y"})
    assert_same(result, a @ b)


def test_batch_dims_broadcast(driver, mesh):
    register_rule(product, "... m k, ... k n -> ... m n", summed="k")
    check_rule(product, randn(2, 1, 3, 5), randn(4, 5, 2))
    silently(product, driver, mesh, (randn(3, 1, 3, 5), P("x")), (randn(4, 5, 2), P("y")))


def test_a_dim_that_only_one_side_has_stays_whole(driver, mesh):
    register_rule(first_three, "b i -> b j")
    check_rule(first_three, randn(4, 6))
    run = sharded(lambda x: sf.with_sharding_constraint(first_three(x), P("x", "y")), driver, mesh, P("x", "y"))
    assert_same(run(randn(4, 6)), randn(4, 6)[:, :3])


def test_an_absent_optional_tensor_keeps_its_place_in_the_pattern(driver, mesh):
    register_rule(affine, "b d, b 1, d -> b d")
    check_rule(affine, randn(4, 5), None, shift=randn(5))
    check_rule(affine, randn(4, 5), randn(4, 1))
    silently(lambda x, shift: affine(x, None, shift), driver, mesh, (randn(4, 5), P("x", "y")), (randn(5), P("y")))


def test_keyword_tensors_are_operands(driver, mesh):
    gated = torch.ops.extending.gated
    register_rule(gated, "b d, d -> b d")
    check_rule(gated, randn(4, 5), gate=randn(5))
    silently(lambda x, gate: gated(x, gate=gate), driver, mesh, (randn(4, 5), P("x", "y")), (randn(5), P("y")))


def test_one_term_covers_a_list_of_tensors(driver, mesh):
    register_rule(total, "i j -> i j")
    silently(lambda a, b: total([a, b, a]), driver, mesh, (randn(4, 5), P("x", "y")), (randn(4, 5), P("x", "y")))


@pytest.mark.parametrize("summed", ["i j", "ij", "i, j", ["i", "j"]])
def test_each_result_is_summed_over_the_dims_that_it_lacks(summed, mesh):
    register_rule(moments, "i j -> i, j", summed=summed)
    check_rule(moments, randn(4, 5))
    silently(moments, "eager", mesh, (randn(4, 5), P("x", "y")))


def test_a_group_splits_along_its_parts(driver, mesh):
    register_rule(head_sums, "b (h d) -> b h")
    check_rule(head_sums, randn(3, 8), 2)
    silently(lambda x: head_sums(x, 2), driver, mesh, (randn(3, 12), P("x", "y")))


@pytest.mark.parametrize("text", ["b d, d -> b d", "b d, d ->"])
def test_an_in_place_op_writes_its_blocks(text, driver, mesh):
    register_rule(scale_, text)
    x = randn(4, 5)
    check_rule(scale_, x, randn(5))
    assert_same(x, randn(4, 5))
    silently(lambda x, by: (scale_(x, by), x)[1], driver, mesh, (x, P("x", "y")), (randn(5), P("y")))


def test_a_function_gives_each_call_its_own_pattern(driver, mesh):
    register_rule(running, lambda x, dim, *, times: "i _ -> i _" if dim == 1 else "_ j -> _ j")
    check_rule(running, randn(4, 5), times=2.0)
    silently(running, driver, mesh, (randn(4, 5), P("y")))
    silently(lambda x: running(x, 0), driver, mesh, (randn(4, 5), P(None, "y")))


def test_a_function_may_return_a_rule(driver, mesh):
    register_rule(running, lambda x, dim: Rule({x: range(x.ndim)}, [range(x.ndim)], whole=[dim], linear=[[x]]))
    check_rule(running, randn(4, 5, 3))
    silently(running, driver, mesh, (randn(4, 5, 3), P("y", None, "x")))


@pytest.mark.parametrize(("term", "whole"), [("batch seq", "seq"), ("batch seq", "batch, seq"), ("b s", "bs")])
def test_a_rule_keeps_whole_the_dims_that_a_string_names(mesh, term, whole):
    register_rule(running, lambda x, dim: Rule({x: term}, [term], whole=whole))
    x = randn(4, 5)
    assert_same(running(sf.device_put(x, P("x", "y"))), x.cumsum(1))


def test_a_rule_sums_over_a_dim_with_a_long_name(mesh):
    register_rule(product, lambda a, b: Rule({a: "n inner", b: "inner e"}, ["n e"], summed="inner"))
    a, b = randn(4, 6), randn(6, 5)
    result = product(*sf.device_put((a, b), (P(None, "y"), P("y"))))
    assert result.spec.unreduced == {"y"}
    assert_same(result, a @ b)


def test_a_new_rule_takes_effect_on_warm_caches(driver, mesh):
    run, x = sharded(running, driver, mesh, P("y")), randn(4, 5)
    with pytest.warns(sf.ShardingWarning, match="register_rule"):
        run(x)
    register_rule(running, "i j -> i j", whole="j")
    with sf.count_collectives(limit=0):
        result = run(x)
    assert_same(result, x.cumsum(1))


def test_a_users_rule_replaces_ours(mesh):
    x = sf.device_put(randn(4, 5), P("x"))
    assert x.sin().spec == P("x")
    register_rule(torch.ops.aten.sin, "... -> ...", whole="...")
    assert x.sin().spec == P()


@pytest.mark.parametrize(
    ("op", "text", "summed", "args", "culprit"),
    [
        (running, "i j -> i j", "", [randn(4, 5)], "splits 'j'"),
        (running, "i j -> i j", "", [randn(4, 5).float() * 1e-6], "splits 'j'"),
        (running, "i j -> i j", "", [torch.arange(20).view(4, 5)], "splits 'j'"),
        (product, "m k, k n -> n m", "k", [randn(4, 5), randn(5, 4)], "splits 'm'"),
        (torch.ops.aten.amax, "i j ->", "j", [randn(4, 5)], "splits 'j'"),
        (torch.ops.aten.addmm, "n, m k, k n -> m n", "k", [randn(2), randn(4, 5), randn(5, 2)], "splits 'k'"),
        (torch.ops.aten.sin, lambda x: Rule({x: "i"}, ["i"], linear=[[x]]), "", [randn(4)], "pending sum"),
    ],
)
def test_check_rule_names_the_strategy_that_is_wrong(op, text, summed, args, culprit):
    register_rule(op, text, summed=summed)
    with pytest.raises(sf.ShardingError, match=culprit):
        check_rule(op, *args)


def test_check_rule_needs_a_rule():
    with pytest.raises(sf.ShardingError, match="no rule"):
        check_rule(running, randn(4, 5))


def test_check_rule_takes_sharded_arguments_on_any_backend(anywhere):
    def check():
        mesh = sf.make_mesh((2, 3), ("x", "y"))
        check_rule("mm", sf.device_put(torch.ones(4, 5), sf.NamedSharding(mesh, P("x"))), torch.ones(5, 2))
        return True

    assert all(anywhere(check))


@pytest.mark.parametrize(
    ("op", "rule", "options", "complaint"),
    [
        (product, "m k, k n", {}, "exactly one '->'"),
        (product, "m (k, k n -> m n", {}, "can't read"),
        (product, "... ... k, k n -> n", {}, "can't read"),
        (product, "m k -> m", {}, "one for each of: a, b"),
        (product, "m k, k n -> m n", {"summed": "kk2"}, "no dim does"),
        (product, "m k, k n -> m n", {"whole": "z"}, "no dim does"),
        (product, "m k, k n -> m n", {"summed": "m"}, "every result has it"),
        (product, "m k, k n -> m n", {"summed": "k", "whole": "k"}, "both summed and whole"),
        (product, 3, {}, "Pass a pattern"),
        (torch.matmul, "m k, k n -> m n", {}, "not an operator"),
        ("extending::missing", "i -> i", {}, "no operator"),
    ],
)
def test_a_bad_registration_is_refused_and_changes_nothing(op, rule, options, complaint):
    before = dict(USER_RULES)
    with pytest.raises(sf.ShardingError, match=complaint):
        register_rule(op, rule, **options)
    assert before == USER_RULES


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("mk, kn -> mn", r"names 1 dims, but its tensor has shape \(4, 5\)"),
        ("m k, n k -> m n", "has size"),
        ("m k, k n -> m n, m n", "2 results"),
        (lambda a, b: 3, "returned 3"),
    ],
)
def test_a_rule_that_does_not_fit_the_call_is_refused(rule, complaint, driver, mesh):
    register_rule(product, rule)
    with pytest.raises(sf.ShardingError, match=complaint):
        sharded(product, driver, mesh, P("x"), P())(randn(4, 5), randn(5, 3))


def _unread(op, x):
    return (op(x), op(x))[1]


def _in_a_loop(op, x):
    return sf.fori_loop(0, 3, lambda _, carry: carry * op(x.detach()) + carry.square() / op(x.detach()), x)


@pytest.mark.parametrize("use", [lambda op, x: op(x) - op(x), _unread, _in_a_loop], ids=["twice", "unread", "loop"])
def test_a_rule_does_not_make_an_op_with_state_pure(use):
    calls = []

    @torch.library.custom_op("extending::counted", mutates_args=())
    def counted(x: Tensor) -> Tensor:
        calls.append(None)
        return x + len(calls)

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda ctx, grad: grad)
    register_rule(counted, "a -> a")

    def run(wrap):
        calls.clear()
        x = torch.linspace(0.1, 0.4, 4, dtype=torch.float64).requires_grad_()
        out = wrap(lambda x: use(counted, x))(x)
        return out, torch.autograd.grad(out.sum(), x), len(calls)

    one_device = sf.make_mesh(1, "d", device_type="cpu")
    assert_same(run(lambda fn: sf.shard(fn, mesh=one_device, fullgraph=True)), run(lambda fn: fn))
