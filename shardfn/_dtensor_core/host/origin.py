"""Which line of the user's program is running."""

import contextlib
import functools
import os
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn.errors import ShardingWarning

_PACKAGE = str(Path(__file__).parents[2])
_LIBRARIES = (
    _PACKAGE + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    functools.__file__,
    "<shardfn",
)
_PYTHON = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (_PYTHON + "site-packages", _PYTHON + "dist-packages")


class Origin(NamedTuple):
    source: str = ""
    phase: str = "forward"
    scope: str = ""
    """The names of the `named_scope`s around the line, joined by slashes."""


name_scope = PassLocal("named scope", "")


def is_library_file(path: str) -> bool:
    """Whether the file is torch's or ours."""
    return path.startswith(_LIBRARIES)


@functools.lru_cache(maxsize=1 << 12)
def _is_users(path: str) -> bool:
    """Python's own library is not the user's either: `logging` and `copy` run ops for the line that calls them."""
    is_pythons = path.startswith((_PYTHON, "<frozen ")) and not path.startswith(_INSTALLED)
    return not is_pythons and not is_library_file(path)


def user_line() -> str:
    """`path:line` of the innermost frame that is not torch's, Python's or ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>:0"


def user_line_in_backward() -> str:
    """As `user_line`, if the running backward pass has called the user's code, such as a hook. Else empty."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not _is_users(frame.f_code.co_filename):
        frame = None if frame.f_code.co_name == "_engine_run_backward" else frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def warn(message: str) -> None:
    """A `ShardingWarning` that points at the user's line."""
    path, _, line = user_line().rpartition(":")
    warnings.warn_explicit(message, ShardingWarning, path, int(line))
