"""Every change that shardfn makes to torch, `transformers` and `peft`.

`scripts/patch_table.py` writes the table in `docs/architecture.md` from these records.
"""

import sys
from collections.abc import Callable
from functools import partial

import attrs
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardfn._dtensor_core.host import flex_attention, patches
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn.errors import ShardingError
from shardfn.nn import ddp_checks, modules, transformers_support
from shardfn.patches import (
    composites,
    control_flow,
    func_kernels,
    generation,
    model_experts,
    model_methods,
    self_tests,
    stock_classes,
    stock_layers,
    training_hooks,
)
from shardfn.pickling import restore_tensor
from shardfn.tensor import ShardedTensor

Version = tuple[int, int]

_TORCH = (2, 11), (2, 15)
_TRANSFORMERS = transformers_support.OLDEST, transformers_support.TOO_NEW
_PEFT = (0, 17), (1, 0)


@attrs.frozen(eq=False)
class Patch:
    """One change to another library."""

    target: str
    reason: str
    self_test: Callable[[Mesh], bool] | None
    """Whether the change has its effect, on a CPU mesh of one axis. `None` if that takes ranks, a GPU or C++."""
    apply: Callable[[], object] | None = None
    """Makes the change for good. Without it, the engine makes the change where `reason` says that it is needed."""
    module: str = "torch"
    """The change waits until the program has imported this."""
    versions: tuple[Version, Version] = _TORCH
    """The oldest version of the library that it is written for, and the first that is too new."""

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_supported(self) -> bool:
        oldest, too_new = self.versions
        return oldest <= transformers_support.version_of(self.library) < too_new


def _method(path: str, wrapper: patches.Wrap, reason: str, needs: str, versions: tuple[Version, Version]) -> Patch:
    """A wrapper on the method at `path`, which relies on its parameter `needs`."""
    module, owner, name = path.rsplit(".", 2)
    return Patch(
        f"`{owner}.{name}`",
        reason,
        lambda _: self_tests.wraps_method_with(getattr(getattr(sys.modules[module], owner), name), needs),
        lambda: patches.wrap(getattr(sys.modules[module], owner), name, wrapper),
        module,
        versions,
    )


PATCHES = (
    Patch(
        "Kernels in front of `tensor_split`, `matrix_rank`, `ctc_loss`, packed sequences, their RNNs and nested masks",
        "torch's own forms read a data pointer, or lose `out=`, before a rule can see them.",
        self_tests.splits_at_sharded_indices,
        composites.gather_data_pointers,
    ),
    Patch(
        "Kernels in front of `pad`, `cumsum` and `embedding_bag`",
        "torch's own forms, or their derivatives, would gather.",
        self_tests.pads_in_one_op,
        composites.keep_operands_split,
    ),
    Patch(
        "A kernel in front of `scaled_dot_product_attention`",
        "In a trace it drops a [mask that is provably causal](experts.md#masks) before torch picks a kernel.",
        self_tests.drops_a_causal_mask,
        composites.drop_causal_masks,
    ),
    Patch(
        "A kernel in front of `_is_all_true`",
        "In a trace, the argument checks of `torch.distributions` become checks that each call makes.",
        self_tests.traces_a_distribution,
        composites.defer_checks,
    ),
    Patch(
        "`check` of the constraints on symmetric matrices",
        "In a trace they have no branch, so `MultivariateNormal` keeps its plan.",
        self_tests.traces_a_covariance,
        stock_classes.check_matrices_without_branching,
    ),
    Patch(
        "A kernel for `_has_compatible_shallow_copy_type`",
        "It decides `p.data = t`, and never reaches a tensor subclass.",
        self_tests.refuses_sharded_data,
        composites.decide_data_assignments,
    ),
    Patch(
        "`TransformerEncoder.forward`",
        "A sharded padded batch gets the zeros that one device's nested tensors leave.",
        self_tests.zeroes_padding,
        stock_classes.zero_padded_positions,
    ),
    Patch(
        "`CausalBias.__new__`",
        "`causal_lower_right` and `causal_upper_left` can be called inside `shard`.",
        self_tests.traces_a_causal_bias,
        stock_classes.keep_causal_bias_plain,
    ),
    Patch(
        "`save_on_cpu.__init__`",
        "With `pin_memory=True` a sharded activation is not gathered. Its blocks go to unpinned memory.",
        self_tests.offloads_without_gathering,
        stock_classes.offload_blocks,
    ),
    Patch(
        "`_validate_sdpa_input` and `setup_compilation_env` in `flex_attention`, and during a sharded call "
        "`flex_attention_hop` and `_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG`",
        "Sharded `flex_attention` runs as ordinary ops.",
        self_tests.runs_flex_attention,
        partial(flex_attention.decompose_flex_attention, stock_layers.is_ours, is_tracing),
    ),
    Patch(
        "`_hop_compile_and_call`, or in torch 2.11 `torch.compile`",
        "In `shard` and `shard_map`, and on sharded tensors, `torch.cond`, `while_loop`, `scan` and `map` run as our "
        "[loops and branches](loops.md).",
        self_tests.traces_torchs_cond,
        control_flow.take_over_torchs,
    ),
    Patch(
        "A `vmap` rule for CPU attention, unless torch has one",
        "`vmap` makes one call, and not one for each sample.",
        self_tests.batches_attention,
        func_kernels.batch_attention,
    ),
    Patch(
        "The kernels of dropout under `torch.func`",
        "A sharded tensor's mask is drawn from the stream that ignores the sharding.",
        self_tests.draws_masks_from_our_stream,
        func_kernels.keep_masks_with_operands,
    ),
    Patch(
        "`ShardedTensor` among the types that `foreach` accepts",
        "Optimisers and clipping stay fused.",
        self_tests.clips_with_foreach,
        partial(patches.allow_foreach, ShardedTensor),
    ),
    Patch(
        "`_engine_run_backward`",
        "It refuses stale views and torch's older `vmap`, and tells a trace which graphs are spent and which values "
        "are gradients.",
        self_tests.refuses_older_vmap,
        partial(patches.around_backward, training_hooks.backward_pass),
    ),
    Patch(
        "Global hooks before and after an optimiser's step",
        "They place its state, compare the ranks, and trace its settings.",
        self_tests.places_optimizer_state,
        training_hooks.hook_optimizer_steps,
    ),
    Patch(
        "`zero_grad` of optimisers and modules",
        "In a trace it drops the gradients unread, so one trace serves the first step and the later ones.",
        self_tests.traces_a_step_once,
        training_hooks.wrap_zero_grad,
    ),
    Patch(
        "`_zeropower_via_newtonschulz` in `Muon`",
        "Outside `shard` it gathers each matrix once, and not for each product.",
        self_tests.gathers_once_for_muon,
        partial(patches.around_muons_iteration, training_hooks.on_whole_matrix),
    ),
    Patch(
        "A global hook on the registration of submodules",
        "It refuses `DistributedDataParallel` around a sharded module.",
        self_tests.refuses_data_parallel,
        partial(register_module_module_registration_hook, ddp_checks.refuse_being_wrapped),
    ),
    Patch(
        "`restore_tensor` among the safe globals",
        "`torch.load` opens sharded tensors with `weights_only=True`.",
        lambda _: restore_tensor in torch.serialization.get_safe_globals(),
        partial(torch.serialization.add_safe_globals, [restore_tensor]),
    ),
    Patch(
        "Python's profile hook, and attribute hooks on the classes and modules that a function uses",
        "While it is traced, they show which state it reads and changes.",
        self_tests.sees_attributes,
    ),
    Patch(
        "`torch.compiler._is_compiling_flag`",
        "While a function is traced, libraries skip their checks of tensor values.",
        self_tests.is_seen_as_compiling,
    ),
    Patch(
        "`custom_function_call` and `__getattribute__` of `autograd.Function`, and `_CheckpointFrame.__init__` and "
        "`CheckpointFunction.apply`",
        "While a `shard_map`, a `remat` or a trace is open, they carry our state into backward passes, and show a "
        "trace each Function's operands.",
        self_tests.sees_functions_and_checkpoints,
    ),
    Patch(
        "`torch._C._swap_tensor_impl`",
        "While we exchange two tensors, a profiler's weak references don't stop that.",
        self_tests.keeps_parameters,
    ),
    Patch(
        "`_process_group_name`",
        "While a group over some ranks is made, its members give it one name.",
        None,
    ),
    Patch(
        "`cpp_extension.include_paths`",
        "While NVRTC compiles a kernel of ours, torch looks for no CUDA toolkit.",
        None,
    ),
    Patch(
        "Inductor's `KernelGroup.codegen_group`",
        "While it compiles a plan, a CPU kernel on several threads is made to raise its error, and not to end the "
        "process.",
        None,
    ),
    Patch(
        "A tagger in `torch.serialization`",
        "Once ranks on an accelerator have compared a call, a comparison that has failed raises before any tensor is "
        "pickled.",
        None,
    ),
    _method(
        "transformers.modeling_utils.PreTrainedModel.save_pretrained",
        model_methods.gathering,
        "All ranks gather the weights, and one writes them.",
        "state_dict",
        _TRANSFORMERS,
    ),
    _method(
        "transformers.modeling_utils.PreTrainedModel.resize_token_embeddings",
        model_methods.keeping_shardings,
        "The new table and head get the shardings of the old ones.",
        "self",
        _TRANSFORMERS,
    ),
    _method(
        "transformers.cache_utils.StaticLayer.lazy_initialization",
        model_methods.splitting_the_cache,
        "A static cache is split as its first keys are.",
        "key_states",
        _TRANSFORMERS,
    ),
    _method(
        "transformers.generation.utils.GenerationMixin.generate",
        generation.picking_from_whole_logits,
        "Tokens are picked from whole logits, and the ranks sample from one stream.",
        "self",
        _TRANSFORMERS,
    ),
    Patch(
        "Entries in `ExpertsInterface`, which a sharded model's config then names",
        "Rows [travel to their experts](experts.md#models-from-transformers).",
        self_tests.has_registered_experts,
        model_experts.register,
        "transformers.integrations.moe",
        _TRANSFORMERS,
    ),
    _method(
        "peft.peft_model.PeftModel.save_pretrained",
        model_methods.gathering,
        "All ranks gather the adapters, and one writes them.",
        "kwargs",
        _PEFT,
    ),
)

applied: set[Patch] = set()


def apply_patches() -> None:
    """Make the lasting changes to each library that the program has imported, unless they have been made.

    An unsupported `transformers` is left as it is, and `shard_module` warns of that for each of its models.
    """
    due = [patch for patch in PATCHES if patch.apply and patch.module in sys.modules and patch not in applied]
    for library in {patch.library for patch in due if not patch.is_supported} - {"transformers"}:
        warn(
            f"shardfn changes {library}, and has not been tried with its version {sys.modules[library].__version__}. "
            "`python -m shardfn doctor` tests those changes."
        )
    for patch in due:
        if patch.apply and (patch.is_supported or patch.library != "transformers"):
            patch.apply()
            applied.add(patch)


def self_tests_on(mesh: Mesh) -> dict[str, Callable[[], None]]:
    """By target, a function that raises if the patch has lost its effect."""

    def run(self_test: Callable[[Mesh], bool]) -> None:
        if not self_test(mesh):
            raise ShardingError("shardfn's change has no effect in this version of the library.")

    active = [patch for patch in PATCHES if patch in applied or not patch.apply]
    return {patch.target: partial(run, patch.self_test) for patch in active if patch.self_test}


def _adapt(module: nn.Module) -> None:
    apply_patches()
    model_experts.route_rows_in(module)


def install() -> None:
    apply_patches()
    modules.adapters.append(_adapt)
