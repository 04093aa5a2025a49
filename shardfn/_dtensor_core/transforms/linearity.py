"""Proving from its ops that a function is linear, and that autograd's pullback of it is its transpose.

The ops are seen below autograd, where no transform hides them: one by one as they run, or in a trace as the nodes of
the graph, with the bodies of loops and branches. Above autograd, no value that depends on the arguments may lose its
derivative, or get one of the user's own.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardfn._dtensor_core.capture.trace import is_traced, running_trace
from shardfn._dtensor_core.graph.graph import Node, Region, Var
from shardfn._dtensor_core.host import dispatcher, functorch, schemas
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.primitives.placement import is_own_hook, tensors_in
from shardfn._dtensor_core.rules.call import Hole, mapped
from shardfn._dtensor_core.rules.rule import Primitive
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.cell import Sharded, root_of
from shardfn._dtensor_core.tensor.driver import Args, Kwargs
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn._dtensor_core.transforms import varying
from shardfn._dtensor_core.transforms.control import masking
from shardfn._dtensor_core.transforms.control.scopes import needs_grad
from shardfn._dtensor_core.transforms.linear_ops import Terms, joined, name_of, terms_of_results
from shardfn.errors import ShardingError

_TO_PYTHON = {
    *("item", "tolist", "numpy", "data_ptr", "untyped_storage", "equal", "allclose"),
    *("__bool__", "__int__", "__float__", "__complex__", "__array__", "__dlpack__"),
}
_CUT = "detach() or no_grad(), where autograd loses it"


class NotLinear(ShardingError):
    """A function that has to be linear is not known to be."""


class _Proof:
    """What the two kinds of proof share. The `refusal` is the error's text, and says `{why}`."""

    def __init__(self, refusal: str) -> None:
        self.refusal = refusal

    def varies(self, x: Tensor) -> bool:
        raise NotImplementedError

    def refuse(self, what: str, *groups: Sequence[Tensor]) -> None:
        if all(any(map(self.varies, group)) for group in groups):
            raise self._passes_through(what)

    def _passes_through(self, what: str) -> NotLinear:
        return NotLinear(self.refusal.format(why=f"passes it through {what}"))

    def _of_results(self, op: Any, args: Args, kwargs: Kwargs, dtypes: Sequence[torch.dtype | None]) -> list[Terms]:
        found = terms_of_results(op, args, kwargs, len(dtypes))
        are_exact = [dtype and not (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes]
        if found is None or any(is_exact and Terms.LINEAR in terms for is_exact, terms in zip(are_exact, found)):
            raise self._passes_through(f"{name_of(op)}, which is not known to be linear in it")
        return found


def _memory_of(x: Tensor) -> object:
    """What a tensor shares with its views."""
    with dispatcher.without_function_modes():
        bare = functorch.unwrapped(x)
        if isinstance(bare, Sharded):
            return root_of(bare)
        return bare.untyped_storage() if bare.layout == torch.strided else bare


class _EagerProof(_Proof):
    """Follows each op as it runs. A write adds its terms to those of all the memory that its target is a view of."""

    def __init__(self, refusal: str, points: Sequence[Tensor]) -> None:
        super().__init__(refusal)
        self._terms = WeakIdKeyDictionary({})
        for x in points:
            self._terms[_memory_of(x)] = Terms.LINEAR

    def _of(self, x: Tensor) -> Terms:
        return self._terms.get(_memory_of(x), Terms.CONSTANT)

    def note(self, op: Any, args: Args, kwargs: Kwargs, returned: Any) -> None:
        names = () if isinstance(op, Primitive) else schemas.written(op)
        written = list(tensors_in(map(schemas.by_name(op, args, kwargs).get, names))) if names else []
        results = written or list(tensors_in([returned]))
        with dispatcher.without_function_modes():
            if results and all(x.is_meta for x in results):  # forward mode finds shapes so
                return
            given, named = mapped(self._of, (args, kwargs), Tensor)
            found = self._of_results(op, given, named, [x.dtype for x in results])
        older = [_memory_of(x) for x in tensors_in((*args, *kwargs.values()))]
        for x, terms in zip(results, found):
            if written:
                self._terms[_memory_of(x)] = terms | self._of(x)
            elif not any(_memory_of(x) is memory for memory in older):
                self._terms[_memory_of(x)] = terms

    def varies(self, x: Tensor) -> bool:
        return Terms.LINEAR in self._of(x)

    def conclude(self, results: Sequence[Tensor]) -> list[Terms]:
        return list(map(self._of, results))


def _variable_of(x: Tensor) -> Var | None:
    """That of all the memory which the tensor is a view of, since a view's own may be out of date."""
    bare = functorch.unwrapped(x)
    return root_of(bare).value if isinstance(bare, Sharded) and is_traced(bare) else None


class _GraphProof(_Proof):
    """Follows the nodes that the function adds to the trace."""

    def __init__(self, refusal: str, points: Sequence[Tensor]) -> None:
        super().__init__(refusal)
        self._nodes = running_trace().graph.nodes
        self._start = self._next = len(self._nodes)
        self._terms: dict[Var | None, Terms] = dict.fromkeys(filter(None, map(_variable_of, points)), Terms.LINEAR)
        self._suspects: list[tuple[str, list[list[Var | None]]]] = []

    def _of(self, variables: Iterable[Var | None]) -> list[Terms]:
        return [self._terms.get(var, Terms.CONSTANT) for var in variables]

    def _follow(self, nodes: Sequence[Node | Region]) -> None:
        for node in nodes:
            found = self._through_region(node) if isinstance(node, Region) else self._through_call(node)
            self._terms |= {var: terms for var, terms in zip(node.results, found) if var}

    def _through_call(self, node: Node) -> list[Terms]:
        call, given = node.call, self._of(node.operands)
        args, kwargs = mapped(lambda hole: given[hole.index], (call.args, call.kwargs), Hole)
        return self._of_results(call.op, args, kwargs, [aval and aval.dtype for aval in call.results])

    def _through_region(self, region: Region) -> list[Terms]:
        """A carry has the terms that it has on any trip."""
        given, count = self._of(region.operands), region.carries
        while True:
            self._terms.update(zip(region.params, given))
            for body in region.bodies:
                self._follow(body.nodes)
            found = list(map(joined, zip(*(self._of(body.results) for body in region.bodies))))
            carry = list(map(joined, zip(given[:count], found)))
            if carry == given[:count]:
                return [*carry, *found[count:]]
            given[:count] = carry

    def note(self, op: Any, args: Args, kwargs: Kwargs, returned: Any) -> None:
        """The graph has it."""

    def varies(self, x: Tensor) -> bool:
        self._follow(self._nodes[self._next :])
        self._next = len(self._nodes)
        return Terms.LINEAR in self._of([_variable_of(x)])[0]

    def refuse(self, what: str, *groups: Sequence[Tensor]) -> None:
        super().refuse(what, *groups)
        self._suspects.append((what, [list(map(_variable_of, group)) for group in groups]))

    def conclude(self, results: Sequence[Tensor]) -> list[Terms]:
        self._follow(self._nodes[self._start :])  # once more, as a pullback gives an earlier region more results
        for what, groups in self._suspects:
            if all(Terms.LINEAR in joined(self._of(group)) for group in groups):
                raise self._passes_through(what)
        return self._of(map(_variable_of, results))


class _BelowAutograd(dispatcher.EngineMode):
    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with dispatcher.lazy_bits_honoured():
            return proofs.as_one_op(lambda: op(*args, **kwargs or {}), op, args, kwargs or {})


def _without_derivative(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those whose use autograd can't follow back to the arguments. A parameter has no history."""
    with dispatcher.without_function_modes():
        return [x for x in tensors if isinstance(x, nn.Parameter) or not (torch.is_grad_enabled() and needs_grad(x))]


class _AboveAutograd(TorchFunctionMode):
    """Refuses to take a value out to Python, or to compute with one of which autograd keeps no record."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        operands = list(tensors_in((*args, *kwargs.values())))
        if name in _TO_PYTHON:
            proofs.refuse(f"{name}, which takes its values to Python", operands)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            proofs.refuse(
                f"{name}, which reads a list's values", [x for x in operands if all(x is not a for a in args)]
            )
        if name == "register_hook" and not is_own_hook(args[1]):
            proofs.refuse("a hook, which may change its cotangent", operands)
        if name in ("grad", "backward") and not kwargs.get("create_graph"):
            proofs.refuse("a backward pass without create_graph=True", operands)
        is_function = bool(args) and isinstance(args[0], type)  # under `torch.func`. A user's own has been refused.
        lost = [] if is_function or name in ("detach", "__get__") else _without_derivative(operands)
        if list(varying.written_by(name, args, kwargs)):  # its target counts as it was before
            proofs.refuse(_CUT, lost)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if lost:
            proofs.refuse(_CUT, lost, list(tensors_in([result])))
        return result


@contextlib.contextmanager
def still_proving() -> Iterator[None]:
    """A derivative's rule starts without function modes, so a user's rule enters this one again."""
    is_needed = proofs.running.get() and not dispatcher.function_mode_on(_AboveAutograd)
    with _AboveAutograd() if is_needed else contextlib.nullcontext():
        yield


def raise_if(is_wrong: Tensor, message: str) -> None:
    """Raise if the flag holds for any sample or device. In a trace, each call makes that check."""
    flag = masking.anywhere(is_wrong)
    if is_tracing():
        torch.ops.aten._assert_async(~flag, message)
    elif not flag.is_meta and flag:
        raise ShardingError(message)


def run_if_linear(
    fn: Callable[..., Sequence[Tensor]], refusal: str, *zeros: Tensor, may_be_affine: bool = False
) -> tuple[Tensor, ...]:
    """`fn(*zeros)`, or `NotLinear` with the text `refusal`, which says `{why}`. The `zeros` require a gradient.

    Where the ops leave open whether a constant is added, the results tell: an affine function gives it at zero.
    """
    proof = (_GraphProof if is_tracing() else _EagerProof)(refusal, zeros)
    with (
        proofs.running.holding((*proofs.running.get(), proof)),
        effects.muted(),
        varying.backward_code_watched(),
        contextlib.nullcontext() if is_tracing() else _BelowAutograd(),
        still_proving(),
    ):
        results = tuple(fn(*zeros))
    proof.refuse(_CUT, _without_derivative(results))
    for x, terms in zip(results, proof.conclude(results)):
        if Terms.CONSTANT in terms and not may_be_affine:
            raise_if((x.detach().abs() > 0).any(), refusal.format(why="does not give zeros for zeros"))
    return results
