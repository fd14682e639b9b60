"""Starting two ranks that listen on 127.0.0.1 alone."""

import os
import subprocess
import sys
import time

import psutil

from tests.support import ROOT


def run_pair(module, folder, *arguments, **environment):
    """Runs `python -m module FOLDER RANK ARGUMENTS...` twice at once."""
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**inherited, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", **environment}
    logs, processes = [folder / f"log{rank}.txt" for rank in range(2)], []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                command = [sys.executable, "-m", module, *map(str, (folder, rank, *arguments))]
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + 400
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    assert [process.wait() for process in processes] == [0, 0], "\n".join(log.read_text()[-5000:] for log in logs)


def listening_addresses():
    connections = psutil.Process().net_connections("inet")
    return sorted({found.laddr.ip.removeprefix("::ffff:") for found in connections if found.status == "LISTEN"})
