"""Closures, users' Functions, checkpoints and random draws, in each wrapper that autograd must see through."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, randn, values_and_gradients
from torch.func import functional_call, grad, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import shardfn as sf
from shardfn import P


def by_rows(fn):
    return sf.shard_map(fn, in_specs=P("y"), out_specs=P("y"))


def in_shard(fn):
    return sf.shard(fn, in_specs=P("y"), fullgraph=True)


WRAPPERS = {
    "shard": in_shard,
    "shard_map": by_rows,
    "remat": lambda fn: lambda x: sf.remat(fn)(sf.device_put(x, P("y"))),
    "shard(shard_map)": lambda fn: in_shard(by_rows(fn)),
    "shard(remat)": lambda fn: in_shard(sf.remat(fn)),
    "remat(shard)": lambda fn: sf.remat(in_shard(fn)),
    "shard_map(remat)": lambda fn: by_rows(sf.remat(fn)),
    "remat(shard_map)": lambda fn: sf.remat(by_rows(fn)),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request, mesh):
    return WRAPPERS[request.param]


def backward(f):
    return lambda w: values_and_gradients(f, [w])[1]


TRANSFORMS = {
    "grad": grad,
    "backward": backward,
    "jvp": lambda f: lambda w: jvp(f, (w,), (w.cos(),)),
    "vmap(grad)": lambda f: lambda w: vmap(grad(f))(torch.stack([w, w.cos()])),
    "grad(grad)": lambda f: grad(lambda w: grad(f)(w).sin().sum()),
}


def test_warm_calls_see_what_a_closure_holds_under_each_transform(wrap):
    model, x = torch.nn.Linear(5, 3).double(), randn(6, 5)

    class Wrapped(torch.nn.Module):
        def __init__(self, forward):
            super().__init__()
            self.model, self.forward = model, forward

        def loss(self, w):
            return functional_call(self, {"model.weight": w}, (x,)).sin().sum()

    wrapped, plain = Wrapped(wrap(lambda x: model(x))), Wrapped(lambda x: model(x))
    for seed, transform in enumerate([*TRANSFORMS.values()] * 2):
        w = randn(3, 5, seed=seed)
        assert_same(transform(wrapped.loss)(w), transform(plain.loss)(w))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_function_may_close_over_a_transformed_tensor(wrap, transform):
    def loss(wrap):
        return TRANSFORMS[transform](lambda w: wrap(lambda x: (x @ w).sin())(x).sum())

    x = randn(6, 5)
    assert_same(loss(wrap)(randn(5, 3)), loss(lambda fn: fn)(randn(5, 3)))


class Scale(torch.autograd.Function):
    """Its derivatives are not the true ones, so a test can tell that they were used."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, w):
        return x * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w.sin(), (g * x * w).sum(0)

    @staticmethod
    def jvp(ctx, dx, dw):
        x, w = ctx.saved_tensors
        return 3 * dx * w + 5 * x * dw


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    backward = Scale.backward


@pytest.mark.parametrize(
    "apply, transform", [*((Scale.apply, name) for name in TRANSFORMS), (OldStyle.apply, "backward")]
)
def test_a_users_function_keeps_its_own_derivatives(wrap, apply, transform):
    def loss(wrap):
        return TRANSFORMS[transform](lambda w: wrap(lambda x: apply(x, w))(x + w).sin().sum())

    x = randn(6, 5)
    assert_same(loss(wrap)(randn(5)), loss(lambda fn: fn)(randn(5)))


class SumsItself(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w * sf.axis_size("y")

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T * sf.axis_size("y"), sf.psum(x.T @ g, "y") * sf.axis_size("y")


def test_a_backward_that_does_its_own_psum_is_not_summed_again(mesh, driver):
    fn, args = sf.shard_map(SumsItself.apply, in_specs=(P("y"), P()), out_specs=P("y")), (randn(6, 5), randn(5, 2))
    actual = values_and_gradients(fn if driver == "eager" else sf.shard(fn), args)
    assert_same(actual, values_and_gradients(lambda x, w: 3 * x @ w, args))


def test_a_varying_gradient_for_arguments_that_do_not_vary_is_refused(mesh):
    class ByPlace(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * sf.axis_index("y"))

    y = sf.shard_map(ByPlace.apply, in_specs=P(), out_specs=P("y"))(randn(2).requires_grad_())
    with pytest.raises(sf.ShardingError, match=r"ByPlace.backward returns a gradient that varies.*pvary"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_works_under_backward(wrap, reentrant):
    def gradients(wrap):
        model, x = torch.nn.Linear(5, 5).double(), randn(6, 5).requires_grad_()
        wrap(lambda x: checkpoint(lambda x: model(model(x).sin()), x, use_reentrant=reentrant))(x).sum().backward()
        return x.grad, model.weight.grad

    actual = gradients(wrap)
    torch.manual_seed(0)
    assert_same(actual, gradients(lambda fn: fn))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_collectives_and_draws_after_shard_map_has_returned(mesh, driver, reentrant):
    def body(x):
        return F.dropout(x * sf.psum(x, "y") * sf.axis_index("y") * torch.rand(5)).sin()

    def gradient(body):
        x, fn = randn(6, 5).requires_grad_(), by_rows(body)
        torch.manual_seed(0)
        (fn if driver == "eager" else in_shard(fn))(x).sum().backward()
        return x.grad

    assert_same(gradient(lambda x: checkpoint(body, x, use_reentrant=reentrant)), gradient(body))


def test_derivatives_use_the_draws_of_the_forward_pass(wrap):
    fn, x = wrap(lambda x: F.dropout(x, 0.5)), torch.ones(6, 8)
    both = lambda x: (fn(x),) * 2  # noqa: E731
    y, pull = vjp(fn, x)
    assert 0 < y.sum() < 2 * x.numel()
    assert_same(pull(x)[0], sf.device_get(y))
    assert_same(vmap(pull, randomness="different")(torch.stack([x, x]))[0], sf.device_get(torch.stack([y, y])))
    assert_same(*sf.device_get(jvp(fn, (x,), (x,))))
    jacobian, y = sf.device_get(jacrev(both, has_aux=True)(x))
    assert_same(jacobian.sum((0, 1)), y)
    (y,), (gradient,) = values_and_gradients(fn, [x])
    assert_same(gradient, y * randn(6, 8, seed=1, dtype=x.dtype))


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout1d, lambda x: F.alpha_dropout(x, training=True)])
@pytest.mark.parametrize("place", [by_rows, lambda fn: lambda x: fn(sf.device_put(x, P("y")))], ids=["manual", "bare"])
def test_dropout_draws_the_same_mask_under_a_transform(mesh, place, dropout):
    def draw(fn):
        torch.manual_seed(0)
        return sf.device_get(place(fn)(torch.ones(6, 8, 2)))

    assert_same(draw(lambda x: vjp(dropout, x)[0]), draw(dropout))


@pytest.mark.parametrize("in_dim", [0, None])
def test_vmap_can_draw_for_each_sample(wrap, in_dim):
    fn, x = wrap(lambda x: F.dropout(x, 0.5)), torch.ones(2, 6, 8)
    sample = grad(lambda x, _: ((y := fn(x)).sum(), y), has_aux=True)
    gradients, y = sf.device_get(vmap(sample, (in_dim, 0), randomness="different")(x if in_dim == 0 else x[0], x))
    assert not torch.equal(y[0], y[1])
    assert_same(gradients, y)


def test_results_may_be_integers_constants_or_unused(wrap):
    def fn(x):
        return x.argmax(1), x.sin(), x.cos(), torch.ones_like(x)

    for transform in TRANSFORMS.values():
        actual, expected = (transform(lambda x, f=f: f(x)[1].sum())(randn(6, 5)) for f in (wrap(fn), fn))
        assert_same(actual, expected)


def test_backward_does_not_run_the_forward_again(mesh):
    fn = sf.shard(lambda x, w: (x @ w).sin().sum(), in_specs=(P(None, "y"), P("y")), out_specs=P())
    x, w = sf.device_put((randn(2, 600), randn(600, 2)), (P(None, "y"), P("y")))
    for _ in range(2):
        loss = fn(x, w.requires_grad_())
        with sf.count_collectives(limit=0):
            loss.backward()


@pytest.mark.parametrize("mask", [None, (7, 7), (3, 1, 7, 7)], ids=["causal", "2d-mask", "4d-mask"])
def test_vmap_does_not_unroll_attention(mesh, mask):
    def attend(q, k):
        bias = mask and noise * k.detach().mean()
        return F.scaled_dot_product_attention(q, k, k.cos(), bias, is_causal=not mask).sin().sum()

    noise, q, k = randn(*mask or ()), randn(3, 2, 7, 4), randn(5, 3, 2, 7, 4)
    fn = sf.shard(vmap(grad(attend, (0, 1)), (None, 0)), in_specs=(P(), P("x")))
    assert_same(fn(q, k), tuple(map(torch.stack, zip(*(grad(attend, (0, 1))(q, one) for one in k)))))
    assert str(fn.plan(q, k).graph).count("flash_attention") == 2


MIXED = {
    "grad(grad)": lambda f: grad(lambda w, x: grad(f)(w, x).square().sum(), 1),
    "jvp(grad)": lambda f: lambda w, x: jvp(lambda x: grad(f)(w, x), (x,), (x.cos(),))[1],
    "grad(jvp)": lambda f: grad(lambda w, x: jvp(lambda w: f(w, x), (w,), (w.cos(),))[1], 1),
    "third": lambda f: grad(lambda w, x: grad(lambda w, x: grad(f)(w, x).square().sum(), 1)(w, x).sin().sum()),
}


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.parametrize("closes_over", [False, True], ids=["argument", "closure"])
@pytest.mark.parametrize("stage", [sf.shard, sf.remat], ids=["shard", "remat"])
def test_a_derivative_by_one_input_is_differentiated_by_another(mesh, stage, closes_over, name):
    def loss(w, x):
        return torch.tanh(x @ w).sin().sum()

    def closing(w, x):
        return stage(lambda x: loss(w, x))(x)

    w, x = randn(5, 3), randn(6, 5, seed=1)
    assert_same(MIXED[name](closing if closes_over else stage(loss))(w, x), MIXED[name](loss)(w, x))


def test_a_result_that_gives_no_gradient_still_requires_one(mesh):
    x = randn(4, 3).requires_grad_()
    count, total = sf.shard(lambda x: (torch.linalg.vector_norm(x, 0), x.sin().sum()), in_specs=P("x"))(x)
    assert count.requires_grad
    torch.autograd.backward([count, total])
    assert_same(x.grad, x.detach().cos())


def test_the_older_vmap_is_refused_by_name(mesh):
    x = sf.device_put(randn(4), P("x")).requires_grad_()
    with pytest.raises(sf.ShardingError, match="jacrev"):
        torch.autograd.grad(x.sin(), x, torch.eye(4).double(), is_grads_batched=True)
    with pytest.raises(sf.ShardingError, match="jacrev"):
        torch.autograd.functional.jacobian(torch.sin, x, vectorize=True)
    with pytest.raises(sf.ShardingError, match="as remat does"):
        torch.autograd.functional.jacobian(sf.remat(torch.sin), randn(4), vectorize=True)
