"""Which line is named as the user's."""

import re
import statistics
import threading

import pytest
import torch

import shardfn as sf


def through_statistics(x):
    return x * statistics.median(x)


def through_threading(x):
    return threading.Thread(target=int).start() or x + 1


@pytest.mark.parametrize("fn", [through_statistics, through_threading])
def test_a_warning_names_the_line_that_called_pythons_library(mesh, fn):
    line = f"at {__file__}:{fn.__code__.co_firstlineno + 1}."
    with pytest.warns(sf.ShardingWarning, match=re.escape(line)):
        sf.shard(fn)(torch.arange(3.0))
