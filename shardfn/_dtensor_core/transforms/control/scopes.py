"""Recording the bodies of a loop or a branch, and making a region of them.

A body is recorded once, outside all transforms, and keeps its autograd graph. Going backward through that graph records
the body of the gradient. The values of the forward body that this one reads become more results of the forward region.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.capture.closure import new_leaf
from shardfn._dtensor_core.capture.trace import Untraceable, is_traced, running_trace
from shardfn._dtensor_core.graph.graph import Body, Node, Region, Var, nodes_within
from shardfn._dtensor_core.graph.hoisting import invariant_params, is_pure
from shardfn._dtensor_core.host import autograd, dispatcher, functorch
from shardfn._dtensor_core.host.ambient import RandomState
from shardfn._dtensor_core.host.history import reached_by_gradients
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.rules.ops.primitives import restride
from shardfn._dtensor_core.rules.ops.regions import one_of
from shardfn._dtensor_core.rules.strategy import is_free
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.aliasing import primitive
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, aval_of, wrap
from shardfn._dtensor_core.transforms import staged

Tensors = Sequence[Tensor]


class ParamKind(enum.IntEnum):
    """How a region reads an operand. Its operands are sorted in this order."""

    CARRY = 0
    SLICE = 1
    CONSTANT = 2


def needs_grad(tensor: Tensor) -> bool:
    return any(layer.requires_grad for layer in functorch.layers(tensor))


def detached_unless(tensor: Tensor, is_reached: bool) -> Tensor:
    """Detach a region's result that no gradient reaches, except under a transform, where a tangent still might."""
    return tensor if is_reached or functorch.transforms_active() or functorch.forward_mode_active() else tensor.detach()


def packed(aval: Aval) -> Aval:
    return Aval.contiguous(aval.shape, aval.dtype, aval.device, aval.varying)


def stack_of(aval: Aval, length: int) -> Aval:
    return aval._replace(shape=(length, *aval.shape), stride=(max(math.prod(aval.shape), 1), *aval.stride))


def sample_aval(tensor: Tensor) -> Aval:
    """The tensor's type, or under `vmap` the type of one sample."""
    aval = aval_of(functorch.unwrapped(tensor))
    return packed(aval._replace(shape=tuple(tensor.shape))) if functorch.batch_dims(tensor) else aval


def conformed(tensor: Tensor, aval: Aval) -> Var:
    """The variable of `tensor`, copied to these strides and varying over these axes if need be."""
    trace = running_trace()
    with dispatcher.below_autograd():
        tensor = placement.vary(trace.lift(tensor), trace.mesh, aval.varying)
        if packed(aval_of(tensor)) != packed(aval):
            raise Untraceable("a value of a loop or branch changes its type under a transform")
        return trace.var_of(tensor if aval_of(tensor) == aval else primitive(restride, tensor, aval))


@attrs.define(eq=False)
class Tape:
    """The recording of one body. Its `results` keep their autograd graph."""

    nodes: list[Node | Region] = attrs.Factory(list)
    results: Tensors = ()
    draws: int = 0
    """How many random keys it takes."""


class Scope:
    """The variables of one region. The scope of a gradient may read those of its `forward` scope."""

    def __init__(self, forward: "Scope | None" = None) -> None:
        self.trace, self.forward = running_trace(), forward
        self.tapes: list[Tape] = []
        self.inputs: list[Tensor] = []
        """The leaves that stand for the region's tensors, in their order."""
        self.originals: list[Tensor] = []
        """The tensors that the arguments among them stand for."""
        self.region: Region | None = None
        self._parent = self.trace.scope
        self.outermost: dict[Var, Var] = {}
        """For each input, the variable outside all regions that it starts as, or is a slice of."""
        self._is_checkpointed = autograd.saved_tensor_hooks_on()
        self._kinds: dict[Var, ParamKind] = {}
        self._operands: dict[Var, Var] = {}
        self._locals: dict[Var, Var] = {}
        """For each variable that the bodies may read, itself or what stands for it here."""
        self._read: set[Var] = set()
        self._stand_ins: dict[int, Tensor] = {}
        self._keys: dict[Hashable, tuple[Tensor, int]] = {}
        self._drawn: set[Hashable] = set()
        self._costly: set[Var | None] = set()
        self._cheap: dict[Var | None, Node] = {}
        self._links: list[tuple[int, Sequence[Var | None], Sequence[Var | None]]] = []

    def _param(self, aval: Aval, kind: ParamKind, phase: str = "forward") -> Var:
        var = Var(aval, self.trace.graph, phase)
        self._locals[var], self._kinds[var] = var, kind
        if kind is ParamKind.CARRY:
            self._costly.add(var)
        return var

    def _leaf(self, like: Tensor, kind: ParamKind, requires_grad: bool) -> Tensor:
        aval, bare = sample_aval(like), functorch.unwrapped(like)
        cell = bare._cell if isinstance(bare, Sharded) and is_traced(bare) else None
        aval = packed(aval) if kind is ParamKind.CARRY else one_of(aval) if kind is ParamKind.SLICE else aval
        var = self._param(aval, kind, cell.value.phase if cell else "forward")
        if cell:
            self.outermost[var] = getattr(self._parent, "outermost", {}).get(cell.value, cell.value)
        if cell and kind is ParamKind.CONSTANT and cell.value.aval == aval and cell.writes == cell.top().writes:
            self.trace.literals.alias(var, cell.value)
        with dispatcher.temporarily_clear_interpreter_stack(), proofs.paused():
            return new_leaf(wrap(Cell(var))).requires_grad_(requires_grad and placement.is_inexact(like))

    def add_input(self, like: Tensor, kind: ParamKind, requires_grad: bool) -> None:
        self.inputs.append(self._leaf(like, kind, requires_grad))
        self.originals.append(like)

    def stand_in(self, tensor: Tensor) -> Tensor | None:
        """What a body gets in place of a tensor that it can reach from outside."""
        bare = functorch.unwrapped(tensor)
        if not isinstance(bare, Sharded) or not is_traced(bare) or bare._cell.value in self._locals:
            return None
        if tensor.retains_grad:  # it can't be swapped
            return None
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self._leaf(tensor, ParamKind.CONSTANT, needs_grad(tensor))
        leaf = self._stand_ins[id(tensor)]
        if not leaf.requires_grad or (tensor.requires_grad and tensor.is_leaf):
            return leaf
        with dispatcher.temporarily_clear_interpreter_stack(), dispatcher.without_dispatch_modes(), torch.enable_grad():
            return self.trace.snapshots([leaf])[0]

    def close_over(self, closure: Tensors) -> None:
        """Make inputs of the tensors that the bodies have used."""
        for tensor in closure:
            leaf = self._stand_ins.pop(id(tensor), None)
            self.inputs.append(self._leaf(tensor, ParamKind.CONSTANT, False) if leaf is None else leaf)
        for leaf in self._stand_ins.values():
            if self.trace.var_of(leaf) in self._read:
                raise self._unreachable(aval_of(leaf))

    def _unreachable(self, aval: Aval) -> Untraceable:
        return Untraceable(
            f"the body of a loop or branch uses a tensor of shape {aval.shape} that can't be found from its closure"
        )

    @contextlib.contextmanager
    def entered(self, tape: Tape) -> Iterator[None]:
        with (
            dispatcher.temporarily_clear_interpreter_stack(),
            autograd.without_saved_tensor_hooks(),
            self.trace.inside(self, tape.nodes),
            self.trace.keys_from(self._key),
        ):
            yield

    @contextlib.contextmanager
    def new_body(self) -> Iterator[Tape]:
        """Record one more body. It uses up no random keys: the region draws them for all its trips."""
        self.tapes.append(tape := Tape())
        self._drawn.clear()
        with RandomState().replayed(), self.entered(tape):
            yield tape

    def _key(self, name: Hashable, shape: Sequence[int]) -> Tensor:
        if self.forward:
            if name not in self.forward._keys:
                raise Untraceable("the backward pass of a loop or branch draws random numbers of its own")
            return self.forward._keys[name][0]
        tape = self.tapes[-1]
        if name not in self._keys:
            aval = Aval.contiguous(shape, torch.int64, self.trace.key_device)
            self._keys[name] = wrap(Cell(self._param(aval, ParamKind.CONSTANT))), tape.draws
        if name not in self._drawn:
            self._drawn.add(name)
            tape.draws += math.prod(shape[:-1])
        return self._keys[name][0]

    def own(self, node: Node | Region) -> None:
        """Note a new node of the body, and whether a gradient should compute its results again or keep them.

        It repeats views, and cheap ops on weights, whose stack would be a copy of the weights.
        """
        self._locals |= {var: var for var in node.results if var}
        if isinstance(node, Region):
            self._costly.update(node.results)
            return
        results = list(filter(None, node.results))
        is_costly = node.call.factors.rule.flops or node.call.effects or not self._costly.isdisjoint(node.operands)
        if is_costly:
            self._costly.update(results)
        if not is_costly or is_free(node.call) or any(var.aval != var.aval.dense() for var in results):
            self._cheap |= dict.fromkeys(results, node)

    def local(self, var: Var) -> Var:
        if var not in self._locals:
            if self.forward and var in self.forward._locals:
                self._take_residual(self.forward, var)
            elif var in self.trace.graph.constants or var in self.trace.flags:
                self._capture(var, var, ParamKind.CONSTANT)
            else:
                raise self._unreachable(var.aval)
        self._read.add(var)
        return self._locals[var]

    def _capture(self, var: Var, operand: Var, kind: ParamKind) -> None:
        self._locals[var] = param = self._param(var.aval, kind, var.phase)
        self._operands[param] = operand

    @functools.cached_property
    def _invariants(self) -> dict[Var | None, Node | None]:
        """The values that are the same on every trip. A gradient computes them again, and so stacks no copies."""
        region = self.region
        assert region
        found: dict[Var | None, Node | None] = dict.fromkeys(region.params[at] for at in invariant_params(region))
        for node in region.bodies[0].nodes if region.length else ():
            if isinstance(node, Node) and is_pure(node) and all(not var or var in found for var in node.operands):
                found |= dict.fromkeys(filter(None, node.results), node)
        return found

    def _take_residual(self, forward: "Scope", wanted: Var) -> None:
        todo = [wanted]
        while todo:
            var = todo.pop()
            if var in self._locals:
                continue
            if (outside := forward._locals[var]) is not var:
                self._locals[var] = self.local(outside)
            elif forward._kinds.get(var) is ParamKind.SLICE:
                self._capture(var, forward._operands[var], ParamKind.SLICE)
            elif var in forward._kinds and var in forward._invariants:
                self._capture(var, forward._operands[var], ParamKind.CONSTANT)
            elif (node := forward._cheap.get(var) or forward._invariants.get(var)) is None:
                self._capture(var, *forward._hand_out(var))
            elif missing := [operand for operand in node.operands if operand and operand not in self._locals]:
                todo += [var, *missing]
            else:
                twins = tuple(result and attrs.evolve(result) for result in node.results)
                operands = tuple(operand and self._locals[operand] for operand in node.operands)
                self.trace.append(attrs.evolve(node, operands=operands, results=twins))
                self._locals |= {result: twin for result, twin in zip(node.results, twins) if result and twin}

    def _hand_out(self, var: Var) -> tuple[Var, ParamKind]:
        """Make `var` a result of the region. A loop stacks it, and the other branch leaves it uninitialised."""
        region = self.region
        assert region
        aval = var.aval if region.length is None else stack_of(var.aval, region.length)
        kind = ParamKind.CONSTANT if region.length is None else ParamKind.SLICE
        for at, result in list(enumerate(region.results))[region.carries :]:
            if result.aval == aval and any(body.results[at] is var for body in region.bodies):
                return result, kind
        for tape, body in zip(self.tapes, region.bodies):
            if region.is_branch and not any(var in node.results for node in tape.nodes):
                with self.entered(tape):
                    body.results.append(conformed(self.trace.blank(aval), aval))
            else:
                body.results.append(var)
        region.results.append(Var(aval, self.trace.graph, region.origin.phase))
        if self._parent:
            self._parent.own(region)
        return region.results[-1], kind

    @property
    def gives_residuals(self) -> bool:
        """Whether a gradient may read the values of this recording: it is in the graph, and under no checkpoint.

        The gradient must be taken beside it, or in the gradient of the region around it, and not in some other body.
        """
        here = self.trace.scope
        is_in_reach = self._parent in (here, getattr(here, "forward", None) or here)
        return is_in_reach and self.region is not None and self.forward is None and not self._is_checkpointed

    def outline(self) -> list[Hashable]:
        """Equal for two recordings of a loop's body only if they compute the same from the same tensors."""
        (tape,) = self.tapes
        with self.entered(tape):
            results = [self.local(self.trace.var_of(result)) for result in tape.results]
        names: dict[Var | None, Hashable] = {own: var for var, own in self._locals.items() if var is not own}
        names |= {self.trace.var_of(leaf): ("input", at) for at, leaf in enumerate(self.inputs)}
        names |= {self.trace.var_of(leaf): ("closure", key) for key, leaf in self._stand_ins.items()}
        numbers: dict[Var | None, int] = {}

        def named(*variables: Var | None) -> Hashable:
            return tuple(names.get(var) or numbers.setdefault(var, len(numbers)) for var in variables)

        def described(node: Node | Region) -> Hashable:
            wiring = named(*node.operands), named(*node.results)
            if isinstance(node, Node):
                return node.call.factors, wiring
            bodies = tuple((len(body.nodes), named(*body.results)) for body in node.bodies)
            return wiring, named(*node.params), bodies, node.carries, node.scanned, node.length, node.reverse

        return [*map(described, nodes_within(tape.nodes)), named(*results)]

    def link(self, operands: Sequence[Var], results: Sequence[Var]) -> None:
        """Note that a derivative passes between these though no op may show it, as with a surrogate gradient."""
        self._links.append((len(self.trace.graph.nodes), list(map(self.local, operands)), results))

    def sources(self, inexact: bool) -> list[set[int]]:
        """For each result of a loop's body, the inputs that it comes from; with `inexact`, by such values alone."""
        (tape,) = self.tapes
        found: dict[Var | None, set[int]] = {self.trace.var_of(leaf): {at} for at, leaf in enumerate(self.inputs)}

        def passed_on(var: Var | None) -> set[int]:
            is_cut = var is None or (inexact and not (var.aval.dtype.is_floating_point or var.aval.dtype.is_complex))
            return set() if is_cut else found.get(var, set())

        by_ops = [(at, node.operands, node.results) for at, node in enumerate(tape.nodes)]
        for _, operands, results in sorted([*self._links, *by_ops], key=lambda link: link[0]):
            reaching = set().union(*map(passed_on, operands))
            found |= {var: found.get(var, set()) | reaching for var in results}
        return [passed_on(self.trace.var_of(result)) for result in tape.results]

    def gradient_sources(self) -> list[set[int]]:
        """For each result of a loop's body, the inputs that its gradient reaches."""
        places = {id(leaf): at for at, leaf in enumerate(self.inputs) if leaf.requires_grad}
        reached = ([result, *reached_by_gradients([result], self.inputs)] for result in self.tapes[0].results)
        return [{places[id(x)] for x in some if id(x) in places} for some in reached]

    def pull_back(self, body: int, chosen: Sequence[int], seeds: dict[int, Tensor]) -> tuple[Tensor | None, ...]:
        """The gradients of the `chosen` inputs of a body, for the cotangents of some of its results."""
        results = [self.tapes[body].results[at] for at in seeds]
        leaves = [self.inputs[at] for at in chosen]
        return staged.leaf_gradients(results, leaves, list(seeds.values()), retain_graph=True)

    def record(
        self, tensors: Tensors, avals: Sequence[Aval], keys: Tensor | None, length: int | None = None, **kind: Any
    ) -> tuple[Tensor, ...]:
        """Add the region to the graph around it. `avals` are those of a body's results, and `keys` has its draws."""
        bodies = []
        for tape in self.tapes:
            with self.entered(tape):
                bodies.append(Body(tape.nodes, [self.local(conformed(*pair)) for pair in zip(tape.results, avals)]))
        for leaf, tensor in zip(self.inputs, tensors, strict=True):
            param = self.trace.var_of(leaf)
            is_carry = self._kinds[param] is ParamKind.CARRY
            self._operands[param] = conformed(tensor, param.aval) if is_carry else self.trace.var_of(tensor)
        for key, row in self._keys.values():
            assert keys is not None
            param, own = self.trace.var_of(key), keys.narrow(-2, row, len(key)) if key.ndim > 1 else keys[..., row, :]
            self._kinds[param] = ParamKind.CONSTANT if length is None else ParamKind.SLICE
            self._operands[param] = conformed(own, packed(aval_of(own)))
        given = [self.trace.var_of(leaf) for leaf in self.inputs]
        params = sorted(dict.fromkeys([*given, *self._operands]), key=self._kinds.__getitem__)
        operands, origin, manual = self.trace.context([self._operands[param] for param in params])
        carries, scanned = (sum(self._kinds[param] is each for param in params) for each in list(ParamKind)[:2])
        avals = [aval if at < carries or length is None else stack_of(aval, length) for at, aval in enumerate(avals)]
        results = [Var(aval, self.trace.graph, origin.phase) for aval in avals]
        known = list(filter(None, operands))
        self.region = Region(known, params, bodies, results, origin, manual, carries, scanned, length, **kind)
        self.trace.append(self.region)
        return tuple(wrap(Cell(var)) for var in results)
