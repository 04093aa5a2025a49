"""Two torchrun nodes on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import train_llama

import shardfn as sf

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_llama.py"


def workers_of(launcher):
    """torchrun gives each a session of its own, so they would outlive a launcher that is killed."""
    files = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    return [int(pid) for file in files for pid in file.read_text().split()]


def kill(launcher):
    if launcher.poll() is None:
        for pid in [*workers_of(launcher), launcher.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def two_nodes(checkpoint, steps):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [EXAMPLE, f"--steps={steps}", f"--checkpoint={checkpoint}", "--every=2"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        nodes = []
        for node in range(2):
            command = [*launch, f"--node-rank={node}", *script]
            nodes.append(stack.enter_context(subprocess.Popen(command, env=environment, **options)))
            stack.callback(kill, nodes[-1])
        yield nodes


def losses(log):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", log)}


@pytest.mark.skipif(sys.platform != "linux", reason="finds torchrun's workers in /proc")
def test_a_run_that_loses_a_node_resumes_to_the_same_loss(tmp_path):
    checkpoint = tmp_path / "checkpoint"
    with two_nodes(checkpoint, steps=10_000) as (first, second):
        next(line for line in first.stdout if 4 in losses(line))
        kill(second)
        last_words = first.communicate(timeout=120)[0]
    assert first.returncode and "ShardingError" in last_words, last_words

    state, unbroken = train_llama.initial_state(), {}
    saved = int(sf.load(checkpoint, {"step": state["step"]})["step"])
    with two_nodes(checkpoint, steps=saved + 4) as nodes:
        logs = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], logs
    for number in range(saved + 4):
        state, unbroken[number + 1] = train_llama.train_step(state, *train_llama.batch(number))
    assert saved >= 4 and f"resumed at step {saved}" in logs[0]
    assert losses(logs[0]) == pytest.approx({step: unbroken[step].item() for step in (saved + 2, saved + 4)}, abs=1e-3)
