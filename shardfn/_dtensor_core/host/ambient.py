"""The state that a function runs under, kept so that it can be run again later to the same effect."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardfn._dtensor_core.host import dispatcher

Autocast = tuple[tuple[str, torch.dtype], ...]


def autocast_state() -> Autocast:
    if not dispatcher.autocast_active():
        return ()
    accelerator = torch.accelerator.current_accelerator()
    devices = ("cpu", accelerator.type) if accelerator else ("cpu",)
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices if torch.is_autocast_enabled(device))


@contextlib.contextmanager
def autocast(wanted: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, _ in autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in wanted:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield


def default_generators(device_type: str) -> list[torch.Generator]:
    """The host's, and that of the current device of this type."""
    if device_type == "cpu":
        return [torch.default_generator]
    module: Any = torch.get_device_module(device_type)
    index = module.current_device()  # which starts the device, and so makes its generators
    return [torch.default_generator, module.default_generators[index]]


class RandomState:
    """The state of the default generators and of some others, as it is now."""

    def __init__(self, generators: Sequence[torch.Generator] = ()) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        started = accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", bool)()
        self._generators = [*default_generators(accelerator.type if accelerator and started else "cpu"), *generators]
        with dispatcher.plain_torch():
            self._states = [generator.get_state() for generator in self._generators]

    def include(self, generator: torch.Generator) -> None:
        self._generators.append(generator)
        with dispatcher.plain_torch():
            self._states.append(generator.get_state())

    def is_present(self) -> bool:
        with dispatcher.plain_torch():
            return all(torch.equal(g.get_state(), saved) for g, saved in zip(self._generators, self._states))

    def now(self) -> "RandomState":
        """The state that the same generators have now."""
        return RandomState(self._generators)

    def restore(self) -> None:
        with dispatcher.plain_torch():
            for generator, saved in zip(self._generators, self._states):
                generator.set_state(saved)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        now = self.now()
        self.restore()
        try:
            yield
        finally:
            now.restore()


def kernel_choices() -> Hashable:
    """torch's settings that decide which ops a function runs."""
    attention = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.math_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        *dispatcher.attention_priorities(),
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        torch.are_deterministic_algorithms_enabled(),
        *dispatcher.function_modes(),
    )
