import socket
import sys
from pathlib import Path

import pytest
import torch

from tests import processes


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed package")
def test_ddp_and_fsdp_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = processes.run(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        Path(__file__).with_name("distributed_worker.py"),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert all(
        f"{name} passed on rank {rank}" in output for name in ("ddp", "fsdp") for rank in (0, 1)
    )
