"""Starts a peer in its own environment, and keeps it warm between workloads."""

import json
import os
import subprocess
import sys
from pathlib import Path

VLLM_BLOCK_SIZE = 32  # Its default of 128 is slower.


class Peer:
    def __init__(self, home: Path, script: str, *arguments: object, environment: dict[str, str]) -> None:
        command = [home / "bin/python", Path(__file__).with_name(script), *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)
        self.version = self._reply()["ready"]

    def time(self, workload: Path) -> dict:
        print(workload, file=self.process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict:
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        sys.exit(f"{type(self).__name__} ended early; its errors are above.")


class Vllm(Peer):
    """It is set up as its CPU guide advises."""

    def __init__(self, home: Path, model: str, precision: str) -> None:
        super().__init__(home, "run_vllm.py", precision, VLLM_BLOCK_SIZE, model, environment=self.environment(home))

    @staticmethod
    def environment(home: Path) -> dict[str, str]:
        return os.environ | {
            "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{home.resolve() / 'lib/libiomp5.so'}",
            "VLLM_CPU_KVCACHE_SPACE": "6",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
        }


class OpenVino(Peer):
    def __init__(self, home: Path, model: str, precision: str) -> None:
        super().__init__(home, "run_openvino.py", precision, model, environment=dict(os.environ))


class LlamaCpp(Peer):
    def __init__(self, home: Path, model: str) -> None:
        path = f"{home.resolve() / 'bin'}{os.pathsep}{os.environ['PATH']}"
        super().__init__(home, "run_llama_cpp.py", model, environment=os.environ | {"PATH": path})
