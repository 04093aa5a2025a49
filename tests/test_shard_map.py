import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, mesh_2x3, randn, sharded, values_and_gradients
from torch.func import grad, jvp, vjp, vmap

import shardfn as sf
from shardfn import P


@pytest.fixture
def shard_map(mesh, driver):
    """`shard_map`, run eagerly or inside `shard`."""

    def make(fn, in_specs, out_specs, **options):
        mapped = sf.shard_map(fn, in_specs=in_specs, out_specs=out_specs, **options)
        return mapped if driver == "eager" else sf.shard(mapped, fullgraph=True)

    return make


def assert_agree(fn, reference, *args):
    assert_same(values_and_gradients(fn, args), values_and_gradients(reference, args))


def kinds(log):
    return [(collective.kind, *collective.axes) for collective in log]


def mlp(x, up, gate, down):
    return (F.silu(x @ gate) * (x @ up)) @ down


MLP_SPECS = P(), P(None, "y"), P(None, "y"), P("y")


def megatron(*args):
    return sf.psum(mlp(*args), "y")


def mlp_arguments(*batch):
    return sf.device_put((randn(*batch, 4, 5), randn(5, 6), randn(5, 6, seed=1), randn(6, 5)), MLP_SPECS)


def test_megatron_mlp_has_one_all_reduce_in_each_pass(shard_map):
    args = [arg.requires_grad_() for arg in mlp_arguments()]
    with sf.count_collectives() as forward:
        y = shard_map(megatron, MLP_SPECS, P())(*args)
    with sf.count_collectives() as backward:
        y.sin().sum().backward()
        gradient = args[0].grad.full_tensor()
    assert kinds(forward) == kinds(backward) == [("all_reduce", "y")]
    assert_same(gradient, grad(lambda *args: mlp(*args).sin().sum())(*sf.device_get([a.detach() for a in args])))


@pytest.mark.parametrize("mapped", [lambda f: f, lambda f: vmap(f, (0, None, None, None))], ids=["alone", "vmap"])
@pytest.mark.parametrize("inside", [False, True])
def test_vmap_adds_no_collectives_to_a_gradient(mesh, driver, mapped, inside):
    def gradients(layer):
        return mapped(grad(lambda *args: layer(*args).sin().sum()))

    if inside:
        fn = sf.shard_map(gradients(megatron), in_specs=MLP_SPECS, out_specs=P())
    else:
        fn = gradients(sf.shard_map(megatron, in_specs=MLP_SPECS, out_specs=P()))
    args = mlp_arguments(7)
    with sf.count_collectives() as log:
        (fn if driver == "eager" else sf.shard(fn, out_specs=P()))(*args).full_tensor()
    assert kinds(log) == [("all_reduce", "y")] * 2


@pytest.mark.parametrize(
    "collective, there, back",
    [
        (lambda x: sf.all_gather(x, "y", tiled=True), "all_gather", "reduce_scatter"),
        (lambda x: sf.all_gather(x, "y", axis=1), "all_gather", "reduce_scatter"),
        (lambda x: sf.psum_scatter(x, "y", tiled=True), "reduce_scatter", "all_gather"),
        (lambda x: sf.psum_scatter(x, "y"), "reduce_scatter", "all_gather"),
        (lambda x: sf.all_to_all(x, "y", 1, 0, tiled=True), "all_to_all", "all_to_all"),
        (lambda x: sf.all_to_all(x, "y", 0, 0), "all_to_all", "all_to_all"),
        (lambda x: sf.ppermute(x, "y", [(0, 1), (1, 2)]), "permute", "permute"),
        (lambda x: x * sf.psum(x, "y"), "all_reduce", "all_reduce"),
    ],
)
def test_a_collective_and_its_transpose_are_one_collective_each(shard_map, collective, there, back):
    x = sf.device_put(randn(9, 6), P("y")).requires_grad_()
    with sf.count_collectives() as log:
        shard_map(collective, P("y"), P("y"))(x).sin().sum().backward()
    assert kinds(log) == [(there, "y"), (back, "y")]


def test_pmax_is_one_all_reduce_and_ties_share_its_gradient(shard_map):
    x = torch.tensor([[1.0, 5.0], [3.0, 5.0], [2.0, 0.0]])
    fn = shard_map(lambda x: sf.pmax(x, "y"), P("y"), P())
    with sf.count_collectives() as log:
        fn(x)
    assert kinds(log) == [("all_reduce", "y")]
    assert_agree(fn, lambda x: x.amax(0, keepdim=True), x)


def test_ppermute_numbers_devices_as_axis_index_does(shard_map):
    axes, ring = ("y", "x"), [(i, (i + 1) % 6) for i in range(6)]
    fn = shard_map(lambda x: sf.ppermute(x + sf.axis_index(axes), axes, ring), P(axes), P(axes))
    assert_same(fn(torch.zeros(6)), torch.arange(6.0).roll(1))


def test_pytrees_numbers_and_keywords_pass_through(shard_map):
    def body(tree, scale, *, shift):
        totals = sf.psum({"a": tree["a"] * scale, "n": 1, "none": None}, ("y", "x"))
        return {"a": totals["a"] + shift + totals["n"], "b": tree["b"]}

    a, b = randn(6, 2), [randn(2, 4), randn(4)]
    fn = shard_map(body, ({"a": P(("y", "x")), "b": P("x")}, None), {"a": P(), "b": P("x")})
    assert_same(fn({"a": a, "b": b}, 2, shift=a[0]), {"a": 2 * a.sum(0, keepdim=True) + a[0] + 6, "b": b})


def test_a_mask_and_a_count_can_be_summed(shard_map):
    x = torch.arange(12).view(6, 2)
    fn = shard_map(lambda x: (sf.psum(x > 4, "y"), sf.pmin(x, "y")), P("y"), P())
    assert_same(fn(x), ((x > 4).view(3, 2, 2).sum(0).int(), x[:2]))


def test_a_varying_scalar_indexes_like_a_number(shard_map):
    def pick(table, i):
        written = table * (i + 1)
        written[..., i, 1:] = table[0, -i, :2]
        return torch.cat([table[1, i], table.narrow(1, i, 2)[0, 1], table.select(2, i)[1, :3], written.sum((0, 1))])

    fn = shard_map(lambda table: pick(table, sf.axis_index("y")), P(), P("y"))
    assert_agree(fn, lambda table: torch.cat([pick(table, i) for i in range(3)]), randn(2, 4, 3))


def test_a_tangent_that_varies_less_than_its_primal_is_still_summed(shard_map):
    fn = shard_map(lambda b, x: sf.ppermute(b + x, "y", [(0, 1)]) + sf.psum(b + x, "y"), (P(), P("y")), P("y"))
    b, x = randn(2), randn(6)
    assert_same(jvp(lambda b: fn(b, x), (b,), (b,))[1], torch.cat([3 * b, 4 * b, 3 * b]))


def test_a_cotangent_that_is_the_same_everywhere_has_a_summed_gradient(shard_map):
    def body(x, seed):
        return grad(lambda seed: sf.psum(vjp(torch.sin, x)[1](seed)[0].sum(), "y"))(seed)

    x = randn(6)
    assert_same(shard_map(body, (P("y"), P()), P())(x, randn(2)), x.cos().view(3, 2).sum(0))


@pytest.mark.parametrize("spec", [None, P("y"), P(None, "x")])
def test_a_closed_over_tensor_is_whole_and_gets_its_gradient(shard_map, spec):
    w, x = sf.device_put(randn(5, 3), spec).requires_grad_(), randn(6, 5)
    shard_map(lambda x: (x @ w).sin(), P(("x", "y")), P(("x", "y")))(x).sum().backward()
    assert_same(w.grad, x.T @ (x @ randn(5, 3)).cos())
    assert getattr(w.grad, "spec", None) == spec


def test_a_module_trains_by_backward_in_the_body(shard_map):
    model, x = torch.nn.Linear(5, 3).double(), randn(6, 5)
    expected = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    shard_map(lambda x: model(x).sin().sum().backward(), P("y"), P())(x)
    assert_same([p.grad for p in model.parameters()], list(expected))


def test_automatic_axes_stay_split_and_may_be_uneven(mesh, driver):
    def body(x):
        assert x.shape == (2, 7)
        return x - sf.pmean(x, "x")

    fn, x = sf.shard_map(body, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}), randn(4, 7)
    with sf.count_collectives() as log:
        y = (fn if driver == "eager" else sf.shard(fn))(sf.device_put(x, P("x", "y")))
    assert y.spec == P("x", "y") and kinds(log) == [("all_reduce", "x")]
    assert_same(y, x - x.view(2, 2, 7).mean(0).repeat(2, 1))


def test_shard_and_constraints_place_the_automatic_axes_in_the_body(shard_map):
    inner = sf.shard(lambda x, w: sf.with_sharding_constraint(x @ w, P(None, "y")).sin(), in_specs=(P("y"), P()))
    fn = shard_map(inner, (P("x"), P()), P("x"), axis_names={"x"})
    assert_agree(fn, lambda x, w: (x @ w).sin(), randn(8, 5), randn(5, 7))


def test_nested_shard_maps_split_one_dim_in_turn(shard_map):
    def inner(x):
        return x * sf.axis_index(("x", "y")) + sf.psum(x, ("x", "y"))

    nested = shard_map(sf.shard_map(inner, in_specs=P("y"), out_specs=P("y")), P("x"), P("x"), axis_names={"x"})
    assert_agree(nested, lambda x: x * torch.arange(6)[:, None] + x.sum(0), randn(6, 2))


def test_a_pending_sum_leaves_and_enters_as_addends(mesh, shard_map):
    pending = P(unreduced={"y"})
    leave = sf.shard_map(lambda x: sf.pcast(x, "y", to="unreduced"), in_specs=P("y"), out_specs=pending)
    enter = shard_map(lambda x: sf.psum(x, "y"), pending, P())
    with sf.count_collectives(limit=0):
        assert leave(randn(6)).spec == pending
    assert_agree(lambda x: enter(leave(x)), lambda x: x.view(3, 2).sum(0), randn(6))


def test_unchecked_takes_the_users_word_that_devices_agree(shard_map):
    fn = shard_map(lambda x: sf.all_gather(x, "y", tiled=True).sin(), P("y"), P(), check_vma=False)
    assert_agree(fn, torch.sin, randn(6, 2))


def test_unchecked_gradients_in_the_body_are_each_devices_own(shard_map):
    loss, w, x = lambda w, x: (x @ w).sin().mean(), randn(5), randn(6, 5)
    fn = shard_map(lambda w, x: sf.pmean(grad(loss)(w, x), "y"), (P(), P("y")), P(), check_vma=False)
    assert_same(fn(w, x), grad(loss)(w, x))


def test_a_write_to_a_block_reaches_the_argument(shard_map):
    x = sf.device_put(torch.zeros(3), P("y"))
    shard_map(lambda x: x.add_(sf.axis_index("y")), P("y"), P("y"))(x)
    assert_same(x, torch.arange(3.0))


def draws(driver):
    def body(x):
        shared = torch.rand(1, 64), F.dropout(torch.ones(1, 64))
        return torch.rand_like(x), F.dropout(x), *shared

    fn = sf.shard_map(body, mesh=mesh_2x3(), in_specs=P("y"), out_specs=P(("x", "y")))
    torch.manual_seed(sf.process_index())
    return sf.device_get((fn if driver == "eager" else sf.shard(fn, mesh=mesh_2x3()))(torch.ones(3, 64)))


def test_random_ops_differ_just_where_an_operand_varies(anywhere, driver):
    results = anywhere(draws, driver)[-1]
    assert [len(rows.unique(dim=0)) for rows in results] == [3, 3, 1, 1]
    assert_same(results, draws("eager"))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_applies_in_the_body_and_its_gradient(shard_map, inside):
    cast = torch.autocast("cpu", torch.bfloat16)
    fn = shard_map(cast(lambda x, w: x @ w) if inside else torch.matmul, (P("y"), P()), P("y"))
    args = randn(6, 4).float(), randn(4, 5).float()
    actual = values_and_gradients(fn if inside else cast(fn), args)
    assert_same(actual, values_and_gradients(cast(torch.matmul), args), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("inside", [False, True])
def test_inference_mode_records_no_graph(shard_map, inside):
    args, mode = [arg.requires_grad_() for arg in mlp_arguments()], torch.inference_mode()
    body = sf.remat(lambda *args: megatron(*args).t().mul_(2))
    y = (shard_map(mode(body), MLP_SPECS, P()) if inside else mode(shard_map(body, MLP_SPECS, P())))(*args)
    assert not y.requires_grad
    assert_same(y, 2 * mlp(*sf.device_get(args)).t())


def test_print_shows_each_devices_block(mesh, capsys):
    sf.shard_map(print, in_specs=P("y"), out_specs=P())(torch.arange(6))
    shown = capsys.readouterr().out
    assert all(f"y={i}: tensor([{2 * i}, {2 * i + 1}])" in shown for i in range(3))


def test_typeof_sees_through_transforms(mesh):
    seen = []

    def body(x):
        seen.extend(map(sf.typeof, (x, sf.psum(x, "x"), sf.all_gather(x, "x", axis=1))))
        return x.sum()

    x = sf.device_put(torch.ones(4, 5, 7), P("x", None, "y"))
    vmap(sf.shard_map(grad(body), in_specs=P("x"), out_specs=P("x"), axis_names={"x"}), 1)(x)
    assert seen == ["float32[2,7@y]{V:x}", "float32[2,7@y]", "float32[2,2,7@y]{V:x}"]


def accumulate(x):
    total = torch.zeros(2, 4, dtype=x.dtype)
    total += x
    return total


def unseen_product(w, x):
    with torch._C.DisableTorchFunction():  # as in a C++ extension
        return (w * x).sum()


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda x: x, r"result.*differs between the devices of axis 'y'.*psum"),
        (lambda x: x if x.sum() > 0 else -x, r"varies over \('y',\).*torch.where"),
        (lambda x: x[x > 0], "varies over"),
        (accumulate, "varies over"),
        (lambda x: sf.psum(x, "z"), "'z' is not one of the manual axes"),
        (lambda x: sf.psum(x, ("y", "y")), "twice"),
        (lambda x: sf.psum("x", "y"), "got a str"),
        (lambda x: sf.ppermute(x, "y", [(0, 1), (2, 1)]), "not a permutation"),
        (lambda x: sf.ppermute(x, "y", [(0, 3)]), "not a permutation"),
        (lambda x: sf.psum_scatter(x, "y", tiled=True), "Pad it"),
        (lambda x: sf.all_to_all(x, "y", 1, 0), "unless tiled=True"),
        (lambda x: sf.all_gather(x, "y", axis=3), "out of range"),
        (lambda x: sf.all_gather(x, "y", to="same"), "must be 'varying'"),
        (lambda x: sf.pcast(x, "y", to="invarying"), "use psum"),
        (lambda x: sf.psum(x, "y", axis_index_groups=[[0], [1, 2]]), "lists of one length"),
        (lambda x: vjp(torch.sin, sf.psum(x, "y"))[1](x), "A cotangent varies"),
        (lambda x: grad(unseen_product)(sf.psum(x, "y"), x), "A gradient varies"),
        (lambda x: jvp(torch.sin, (sf.psum(x, "y"),), (x,)), "A tangent varies"),
        (lambda x: sf.shard_map(torch.sin, in_specs=P(), out_specs=P(), axis_names="y")(x), "already manual"),
    ],
)
def test_a_mistake_in_the_body_is_named(shard_map, driver, body, message):
    with pytest.raises(sf.ShardingError, match=message + "|depends on the values" * (driver == "shard")):
        shard_map(body, P("y"), P())(randn(6, 4))
    assert_same(shard_map(torch.sin, P("y"), P("y"))(randn(6)), randn(6).sin())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: sf.shard_map(abs, in_specs=P("y"), out_specs=P("y"))(randn(7)), r"args\[0\].*does not divide by 3"),
        (lambda: sf.shard_map(abs, in_specs=P("y"), out_specs=P(), axis_names={"x"})(randn(6)), "Add 'y' to"),
        (lambda: sf.shard_map(abs, in_specs=P(), out_specs=P(), axis_names={"z"})(randn(6)), "'z'"),
        (lambda: sf.shard_map(abs, in_specs=P("y"), out_specs=P())(1.0), "torch.as_tensor"),
        (lambda: sf.shard_map(torch.sum, in_specs=P("y"), out_specs=P("y"))(randn(6)), r"result.*shape \(\)"),
        (lambda: sf.psum(randn(3), "y"), "outside shard_map"),
        (lambda: sf.shard(lambda x: x * sf.axis_index("y"))(randn(3)), "outside shard_map"),
        (
            lambda: sf.shard_map(lambda: grad(torch.sum)(randn(2)), in_specs=(), out_specs=P(), check_vma=False)(),
            "each device's own",
        ),
    ],
)
def test_a_mistake_in_the_call_is_named(mesh, call, message):
    with pytest.raises(sf.ShardingError, match=message):
        call()


def test_without_in_specs_each_argument_is_taken_as_it_lies(driver, mesh):
    def body(x, pinned, whole):
        assert (x.shape, pinned.shape, whole.shape) == ((2, 6), (4, 3), (6,))
        return sf.psum((x * whole).sum() + pinned.sum(), "x")

    def f(x, whole):
        pinned = sf.with_sharding_constraint(x.sin(), P(None, "x"))
        return sf.shard_map(body, out_specs=P(), axis_names="x")(x, pinned, whole)

    x, whole = randn(4, 6), randn(6)
    assert_same(sharded(f, driver, mesh, P("x", "y"), P())(x, whole), (x * whole).sum() + x.sin().sum())


def test_without_in_specs_the_planner_never_chooses_what_the_body_sees(mesh):
    sums, x = sf.shard_map(lambda x: x.sum(0, True), out_specs=P("x")), randn(4, 6)
    with pytest.warns(sf.ShardingWarning, match="no in_spec"):
        assert_same(sf.shard(lambda x: sums(2 * x), in_specs=P("x"))(x), 2 * x.view(2, 2, 6).sum(1))


def test_vmap_keeps_its_batch_split_along_an_axis_that_no_spec_names(driver, mesh):
    layer = sf.shard_map(lambda x, w: sf.psum(x @ w, "y").sin(), in_specs=(P(None, "y"), P("y")), out_specs=P())
    slopes, args = vmap(grad(lambda *a: layer(*a).sum(), 1)), (randn(4, 5, 6), randn(4, 6, 7))
    run = sharded(slopes, driver, mesh, P("x", None, "y"), P("x", "y"))
    with sf.count_collectives() as issued:
        found = run(*args)
    assert_same(found, args[0].mT @ (args[0] @ args[1]).cos())
    assert [collective.axes for collective in issued] == [("y",)]


def test_under_vmap_a_body_may_still_use_such_an_axis(driver, mesh):
    f = sf.shard_map(lambda x: sf.psum(x * (1 + sf.axis_index("x")), "x"), in_specs=P("y"), out_specs=P("y"))
    assert_same(sharded(vmap(f), driver, mesh, P("x", "y"))(randn(4, 6)), 3 * randn(4, 6))


def test_a_numpy_array_that_is_split_becomes_a_tensor(mesh):
    planned = sf.shard(torch.mul, in_specs=(P("y"), P()), fullgraph=True)
    by_hand = sf.shard_map(torch.mul, in_specs=(P("y"), P()), out_specs=P("y"))
    x, scale = randn(6), randn(1)
    for _ in range(2):
        assert_same((planned(x.numpy(), scale), by_hand(x.numpy(), scale)), (x * scale, x * scale))
        x += 1
    assert planned.plan(x.numpy(), scale).in_specs == (P("y"), P())


def test_a_numpy_result_is_joined_as_its_spec_says(mesh):
    joined = sf.shard_map(lambda: torch.arange(2).numpy(), in_specs=(), out_specs=P("y"))()
    assert_same(joined, torch.arange(2).repeat(3))
