"""A `shard`ed function that runs in stages. It is traced for one row of its mesh, which lacks the stages' axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.guards.reads import Values
from shardfn._dtensor_core.host import functorch, trees
from shardfn._dtensor_core.jit.entry import Entry, Options
from shardfn._dtensor_core.jit.function import Arguments, JitFunction, Obstacle, mesh_for
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding
from shardfn._dtensor_core.pipelines.entry import StagedEntry, Staging
from shardfn._dtensor_core.primitives.placement import mesh_under
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.surroundings import is_staged
from shardfn.errors import ShardingError
from shardfn.partition_spec import P


class StagedFunction(JitFunction):
    _traces_backward = False

    def __init__(
        self,
        fn: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        mesh: Mesh | None,
        options: Options,
        staging: Staging,
    ) -> None:
        def on_a_row(spec: Any) -> Any:
            own = spec.spec if isinstance(spec, NamedSharding) else P(spec) if isinstance(spec, str) else spec
            if isinstance(own, P) and staging.axis in (*own.axis_names, *own.unreduced):
                raise ShardingError(
                    f"{options.name} has the spec {own}. Its specs name only the axes other than {staging.axis!r}, "
                    "which the stages take."
                )
            return own

        named = [spec.mesh for spec in trees.leaves((in_specs, out_specs)) if isinstance(spec, NamedSharding)]
        mesh = mesh or next((own for own in named if staging.axis in own.shape), None)
        staging.on(mesh.axis(staging.axis, options.name).size if mesh else 1, options.microbatches)
        super().__init__(fn, trees.tree_map(on_a_row, in_specs), trees.tree_map(on_a_row, out_specs), mesh, options)
        self._staging = staging

    def _mesh_for(self, call: Arguments) -> Mesh:
        """Placed weights are on rows, which don't have the axis."""
        whole = (x for x in call.tensors if (mesh := mesh_under(x)) and self._staging.axis in mesh.shape)
        return self._mesh or mesh_for(None, None, list(whole), self._options.name)

    def _traced_on(self, mesh: Mesh) -> Mesh:
        return mesh.select(**{mesh.axis(self._staging.axis, self._options.name).name: 0})

    def _entry(self, call: Arguments, *args: Any) -> Entry:
        return StagedEntry(self._mesh_for(call), self._staging, *args)

    def _op_by_op(self, obstacle: Obstacle, call: Arguments) -> Any:
        raise ShardingError(f"{self._options.name} can't be traced, so it can't be cut into stages: {obstacle.reason}.")

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_staged() or functorch.transforms_active() or functorch.forward_mode_active() or proofs.running.get():
            raise ShardingError(
                f"{self._options.name} runs in stages, and is called inside `shard`, `shard_map` or a transform. Call "
                "it outside, and differentiate inside it."
            )
        return super().__call__(*args, **kwargs)

    def staged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[StagedEntry, Values, list[Tensor]]:
        """The trace for these arguments, with its inputs. Nothing runs."""
        entry, values = self.trace(args, kwargs)
        assert isinstance(entry, StagedEntry)
        return entry, values, entry.inputs(values)

    @torch.compiler.disable
    def place(self, /, *args: Any, **kwargs: Any) -> None:
        """Move each closed-over weight to its stage, in place, as the first call would. All may be meta tensors."""
        entry, _, inputs = self.staged(args, kwargs)
        entry.move_weights(entry.deal(inputs), inputs)
