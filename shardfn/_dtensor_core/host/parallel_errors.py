"""Letting an error out of a CPU kernel of Inductor's that runs on several threads.

Inductor checks indices by throwing, and an exception that leaves an OpenMP loop ends the process. So each trip of such
a loop catches it, the trips and loops after that are skipped, and it is thrown again once the threads have joined.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from shardfn._dtensor_core.host import patches

_THROWS = re.compile(r"TORCH_CHECK|\bthrow\b")
_PARALLEL = re.compile(r"^( *)#pragma omp parallel.*\n\1\{\n(?:.*\n)*?\1\}$", re.MULTILINE)
_SHARED_WORK = re.compile(r" *#pragma omp (for|single)\b")

_BEFORE = "{ std::atomic<bool> has_failed{false}; std::exception_ptr failure;"
_TRY = " if (!has_failed.load(std::memory_order_relaxed)) try {"
_CATCH = "} catch (...) { if (!has_failed.exchange(true)) failure = std::current_exception(); } "
_AFTER = "if (failure) std::rethrow_exception(failure); }"


def _body_of(lines: list[str], pragma: int) -> tuple[int, int]:
    """The lines with the braces around one piece of shared work, which is a trip of the last loop that is collapsed."""
    collapsed = re.search(r"collapse\((\d+)\)", lines[pragma])
    openings = [at for at in range(pragma, len(lines)) if lines[at].strip() == "{"]
    first = openings[int(collapsed[1]) - 1 if collapsed else 0]
    return first, lines.index(lines[first].replace("{", "}"), first)


def _guarded(region: re.Match[str]) -> str:
    if not _THROWS.search(region[0]):
        return region[0]
    lines = region[0].split("\n")
    for first, last in [_body_of(lines, at) for at, line in enumerate(lines) if _SHARED_WORK.match(line)]:
        lines[first], lines[last] = lines[first] + _TRY, _CATCH + lines[last]
    return "\n".join([_BEFORE, *lines, _AFTER])


def with_errors_kept(source: str) -> str:
    """A kernel's C++, in which nothing is thrown out of a parallel region. One that never throws stays as it is."""
    return _PARALLEL.sub(_guarded, source)


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    from torch._inductor.codegen.cpp import KernelGroup

    def codegen_group(*args: Any, **kwargs: Any) -> str:
        return with_errors_kept(torchs(*args, **kwargs))

    torchs: Any = getattr(KernelGroup, "codegen_group", None)
    with patches.replaced(KernelGroup, "codegen_group", codegen_group):
        yield


kept = patches.Shared(_patched)
"""Kernels that are made in this block raise their errors, on any number of threads."""
