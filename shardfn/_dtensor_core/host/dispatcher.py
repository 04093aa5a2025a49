"""What the engine asks of torch's dispatcher: its keys, its modes and its fake tensors."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

__all__ = ["OpOverload", "TorchDispatchMode", "pytree", "temporarily_clear_interpreter_stack"]

_C: Any = torch._C
_Key = _C.DispatchKey


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, (_C.DispatchKeySet(getattr(_Key, name)) for name in names))


_LAZY_BITS = _keys("Conjugate", "Negative", "ZeroTensor")
_ABOVE_PYTHON = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_Key.Python) - _keys("Python")
_TRANSFORMS = _ABOVE_PYTHON - _LAZY_BITS - _keys("PythonTLSSnapshot")  # in torch 2.11 subclasses need that key
_AUTOCAST = _keys("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
share_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
no_torch_function: Any = _C._disabled_torch_function_impl
in_engine: Callable[[], bool] = _C._is_torch_function_all_disabled  # as it is under `below_autograd`
profiling: Callable[[], bool] = _C._autograd._profiler_enabled
attention_priorities: Callable[[], list[int]] = _C._get_sdp_priority_order
function_mode_stack: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
without_function_modes: Callable[[], Any] = _C.DisableTorchFunction
without_dispatch_modes: Callable[[], Any] = _disable_current_modes
ShapeDependsOnData = (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException)
NoShapeFunction = (fake_tensor.UnsupportedOperatorException, NotImplementedError)


class below_autograd:
    """A context in which ops skip autograd, autocast, `torch.func` and function modes, as in `__torch_dispatch__`."""

    def __enter__(self) -> None:
        self._keys, self._functions = _C._ExcludeDispatchKeyGuard(_TRANSFORMS), _C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *error: object) -> None:
        self._functions.__exit__(*error)
        self._keys.__exit__(*error)


class EngineMode(TorchDispatchMode):
    """A mode that meets every op of a model, and so can't afford the Python that torch puts around each.

    Its `__torch_dispatch__` must be `never_compiled`.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def call_inside(self, fn: Callable[..., Any], *args: Any) -> Any:
        """From `__torch_dispatch__`, where the mode is off: call `fn` with it on again."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            return fn(*args)
        finally:
            _C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Ops run for real and unobserved, even in the middle of a trace."""
    with below_autograd(), _disable_current_modes() if _C._len_torch_dispatch_stack() else contextlib.nullcontext():
        yield


def lazy_bits_honoured() -> Any:
    """`__torch_dispatch__` switches off lazy conjugation, which complex kernels rely on inside. This restores it."""
    return _C._ForceDispatchKeyGuard(
        _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    )


def with_lazy_bits(tensor: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    """A view of the tensor that is conjugated or negated when it is read."""
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


@contextlib.contextmanager
def as_from_the_top() -> Iterator[None]:
    """Undoes `below_autograd`, except for autocast, for tools that need the whole dispatcher."""
    excluded = _C._dispatch_tls_local_exclude_set() - (_TRANSFORMS - _AUTOCAST)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded), _C._EnableTorchFunction():
        yield


def fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)


class _SharedFakeMode(threading.local):
    """Making a mode takes longer than finding an op's shapes under it."""

    def __init__(self) -> None:
        self.mode = fake_mode()

    def on_device(self, meta: Tensor, device: torch.device) -> Tensor:
        """A fake tensor like the meta tensor. Making it by an op under the mode takes ten times as long."""
        return fake_tensor.FakeTensor(self.mode, meta, device)


shared_fake = _SharedFakeMode()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def inductor(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """`torch.compile`'s default backend. A graph of ATen ops needs no Dynamo, whose entry outlasts a small kernel."""
    backend: Any = torch._TorchCompileInductorWrapper
    return backend(None, None, False)(graph, examples)


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher hands over a new Python object for a generator each time; this stays the same."""
    return generator._cdata  # type: ignore[attr-defined]


def autocast_active() -> bool:
    return _C._is_any_autocast_enabled()


def is_subclass_of_a_wrapper(error: RuntimeError) -> bool:
    """torch can't give a subclass to a tensor that a dispatch mode has made."""
    return "already associated to a python object" in str(error)


def _as_meta() -> Any:
    """`_IncludeDispatchKeyGuard` would do, but in torch 2.11 it leaves the key behind."""
    included = _C._dispatch_tls_local_include_set() | _keys("Meta")
    return _C._ForceDispatchKeyGuard(included, _C._dispatch_tls_local_exclude_set())


def adopt_metadata(wrapper: Tensor, other: Tensor) -> None:
    """Give a wrapper tensor the sizes and strides of another."""
    with below_autograd(), _C._DisableTorchDispatch(), _as_meta():
        wrapper.set_(Tensor.untyped_storage(other), other.storage_offset(), other.shape, other.stride())


def function_modes() -> list[Any]:
    """The class of each of the user's function modes that is on, and for `with torch.device(...)` the device."""
    modes = function_mode_stack()
    return [getattr(mode, "device", type(mode)) for mode in modes if not type(mode).__module__.startswith("shardfn.")]


def function_mode_on(kind: type) -> bool:
    return any(isinstance(mode, kind) for mode in function_mode_stack())


def dispatch_mode_on(kind: type) -> bool:
    return any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())


def never_compiled(fn: Any) -> Any:
    """Keep `torch.compile` out of `fn` and all that it calls. Unlike `torch.compiler.disable`, calls pay nothing."""
    frames = _C._dynamo.eval_frame
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return fn


def as_plain_subclass() -> Any:
    """A context in which a subclass's `__torch_function__` is not called."""
    return _C.DisableTorchFunctionSubclass()


def _dispatch_modes_from(*modules: str) -> bool:
    if not _C._len_torch_dispatch_stack():
        return False
    return any(type(mode).__module__ in modules for mode in _get_current_dispatch_mode_stack())


def hidden_from_checkpoints() -> Any:
    """A selective checkpoint would keep the results of a program's kernels, whose memory the program uses again."""
    return _disable_current_modes() if _dispatch_modes_from("torch.utils.checkpoint") else contextlib.nullcontext()


def is_fx_tracing() -> bool:
    """Whether `make_fx` records the ops that run, as it does in `torch.func.linearize`."""
    return _dispatch_modes_from("torch.fx.experimental.proxy_tensor")
