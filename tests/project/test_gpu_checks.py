"""`benchmarks/gpu_checks.py` on a CPU: it must reach its end on hardware that we can't try it on."""

import subprocess
import sys

import gpu_checks
import gpu_results
import pytest
import torch


def run(*args):
    command = [sys.executable, gpu_checks.__file__, "--tiny", "--device=cpu", *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout


@pytest.mark.slow
def test_a_check_that_runs_out_of_time_fails_and_the_next_one_starts():
    status, out = run("--limit=0.1", "opinfo", "doctor")
    assert status == 1 and out.count("no end in 0.1 s") == 2 and out.endswith("failed: opinfo, doctor\n")


@pytest.mark.parametrize("wrong", [torch.tensor([1.0, 2.1]), torch.tensor([1.0, torch.nan]), torch.ones(1)])
def test_a_comparison_fails_on_a_wrong_value(wrong):
    right = torch.tensor([1.0, 2])
    assert "0.0e+00" in gpu_results.compared(("same", right, right, 0))
    with pytest.raises(AssertionError, match="other"):
        gpu_results.compared(("other", [right, wrong], [right, right], 0.01))


@pytest.mark.slow
def test_the_checks_of_values_hold_in_one_process_and_on_ranks():
    status, out = run(*gpu_results.CHECKS, "ranks")
    assert status == 0 and out.endswith("skipped: none; failed: none\n"), out
