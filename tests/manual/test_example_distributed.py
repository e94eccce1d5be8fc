"""The distributed example, started as its users start it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from processes import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "distributed_inversion.py"


def misfits(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *torchrun, f"--master-port={port}", EXAMPLE, "--size=21", "--steps=12"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return [float(number) for number in re.findall(r"misfit +(\S+)", run.stdout)]


def test_the_inversion_does_not_depend_on_the_number_of_ranks():
    first, last = misfits(1)
    assert last < 0.2 * first
    assert misfits(2) == pytest.approx([first, last], rel=2e-3)
