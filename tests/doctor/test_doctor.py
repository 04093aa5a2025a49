import subprocess
import sys

import pytest
import torch
from cuda_stand_ins import lent_kernels, skip_without_cpu_kernel

import shardfn as sf
from shardfn import doctor
from shardfn.__main__ import main
from shardfn._dtensor_core.runtime.backends import pieces
from shardfn._dtensor_core.tensor import sampling
from shardfn.doctor import kernels, training


def run(*args):
    return subprocess.run([sys.executable, "-m", *args], capture_output=True, text=True, timeout=300)


def test_alone_it_passes_and_says_what_it_could_not_check(capsys):
    assert doctor.examine("cpu", 60)
    report = capsys.readouterr().out
    assert torch.__version__ in report and "Run under torchrun" in report and " 0 failed" in report
    assert "shard(grad(f))" in report


def test_it_finds_a_dropout_that_keeps_too_much(monkeypatch):
    monkeypatch.setattr(sampling, "threshold_below", lambda p, dtype: 1 << 53)
    with pytest.raises(AssertionError, match="kept 100%"):
        training.checks(sf.make_mesh(3, "all", device_type="cpu"))["a step, eagerly"]()


@pytest.mark.slow
def test_under_torchrun_it_passes_and_measures_the_hardware():
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = run(*launch, "-m", "shardfn", "doctor", "--device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 ranks over gloo" in done.stdout and "Hardware(float32_flops=" in done.stdout
    assert done.stdout.count(" 0 failed") == 1


def test_it_finds_a_maximum_that_loses_nan(capsys, monkeypatch):
    monkeypatch.setitem(pieces.COMBINE, "max", torch.fmax)
    monkeypatch.setattr(kernels, "CUDA", {})
    monkeypatch.setattr(doctor.hardware, "measure", lambda mesh: None)
    monkeypatch.setattr(training, "checks", lambda mesh: {})
    monkeypatch.setattr(sys, "argv", ["shardfn", "doctor", "--device=cpu", "--timeout=61"])
    assert main() == 1
    assert "FAILED max of float32" in capsys.readouterr().out


@pytest.mark.skipif(hasattr(torch, "npu"), reason="torch_npu is loaded")
def test_a_missing_device_is_one_line_that_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["shardfn", "doctor", "--device=npu"])
    assert main() == 1
    assert "shardfn[npu]" in capsys.readouterr().err


@pytest.mark.skipif(hasattr(torch, "npu"), reason="the stand-ins yield to torch_npu")
@pytest.mark.parametrize("name", [name for name in kernels.CUDA | kernels.NPU if name != "fused dropout"])
def test_its_device_only_cases_pass_over_the_stand_ins(name):
    case = (kernels.CUDA | kernels.NPU)[name]
    with lent_kernels():
        skip_without_cpu_kernel(lambda: "_scaled_mm" in name and case.fn(*map(torch.ones, case.shapes)))
        kernels._check(sf.make_mesh(3, "all", device_type="cpu"), case)
