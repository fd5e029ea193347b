"""A four-node query with a pilot: this checkout under `fedfreq supernode`, beside a release.

    python -m benchmarks.deployment --release DIR [default] [roster] [trust-server] [KEY=VALUE]

The release runs under `flower-supernode`, and Flower polls as it does by default. The time is that
of `flwr run --stream`, from the analyst's command to its end, with the nodes already connected.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from examples import hospitals
from fedfreq_simulations.offline import offline

ROOT = Path(__file__).parents[2]
NAMES = [f"hospital-{number}" for number in range(1, 5)]
_PATIENCE = 600  # seconds


class _Machine(ExitStack):
    """Runs programs on a checkout's code, each in its own home, and ends them all on exit."""

    def __init__(self, checkout: Path) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        code = (checkout, checkout / "strategies", checkout / "simulations")
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, code)),
            "PYTHONUNBUFFERED": "1",
        }
        for name in ("PYTHONDONTWRITEBYTECODE", "FLWR_SUPEREXEC_TASK_POLL_INTERVAL"):
            self.environment.pop(name, None)

    def start(self, name: str, *command: object) -> "subprocess.Popen[bytes]":
        (home := self.folder / name).mkdir(exist_ok=True)
        environment = self.environment | {"FLWR_HOME": str(home)}
        with (home / "log").open("wb") as log:
            process = subprocess.Popen(
                list(map(str, command)), cwd=home, env=environment, stdout=log, stderr=log
            )
        self.callback(_kill, process)
        return process

    def run(self, name: str, *command: object) -> str:
        if self.start(name, *command).wait(_PATIENCE):
            sys.exit(self.log(name))
        return self.log(name)

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text()

    def wait_for(self, name: str, text: str) -> None:
        deadline = time.monotonic() + _PATIENCE
        while text not in (log := self.log(name)):
            if "Error" in log or time.monotonic() > deadline:
                sys.exit(log)
            time.sleep(0.1)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        first = psutil.Process(process.pid)
        for each in [first, *first.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _roster(machine: _Machine) -> str:
    lines = [machine.run(name, "fedfreq", "init", name) for name in NAMES]
    own = [line for text in lines for line in text.splitlines() if line.startswith(tuple(NAMES))]
    (path := machine.folder / "roster.txt").write_text("\n".join(own) + "\n")
    return f"roster='{path}'"


_MODES: dict[str, Callable[[_Machine], str]] = {
    "default": lambda machine: "",
    "roster": _roster,
    "trust-server": lambda machine: "trust-server=true",
}


def timed(checkout: Path, supernode: str, mode: str, data: Path) -> tuple[float, int]:
    """The seconds that a query takes, and its exchanges."""
    with _Machine(checkout) as machine:
        address = f"127.0.0.1:{(port := _free_port())}"
        machine.start("link", "flower-superlink", "--insecure", "--port", port)
        extra = _MODES[mode](machine) if mode in _MODES else mode
        machine.wait_for("link", "Uvicorn running")
        for name in NAMES:
            config = f"data='{data / name / 'diagnoses.csv'}' user='patient' item='code' {extra}"
            own = ("--port", _free_port(), "--node-config", config)
            machine.start(name, *supernode.split(), "--insecure", "--superlink", address, *own)
        for name in NAMES:
            machine.wait_for(name, "SuperNode ID")
        (analyst := machine.folder / "analyst").mkdir()
        link = f"[superlink.timed]\naddress = '{address}'\ninsecure = true\n"
        (analyst / "config.toml").write_text(link)
        query = f"nodes=4 domain='{data / 'codes.txt'}' out='{analyst / 'out'}'"
        began = time.perf_counter()
        log = machine.run(
            "analyst", "flwr", "run", checkout, "timed", "--stream", "--run-config", query
        )
        seconds = time.perf_counter() - began
        if "FINISHED" not in log or "pilot" not in log:
            sys.exit(log)
        if json.loads((analyst / "out" / "run.json").read_text())["nodes_counted"] != len(NAMES):
            sys.exit(log)
        return seconds, machine.log(NAMES[0]).count("Receiving:")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--release", type=Path, required=True, help="a checkout of the release")
    modes = f"{', '.join(_MODES)}, or node-config pairs such as 'max-cohort=4'"
    parser.add_argument("modes", nargs="*", default=["default"], help=modes)
    given = parser.parse_args()
    if not (given.release / "pyproject.toml").is_file():
        parser.error(f"{given.release} is not a checkout")
    if unknown := [mode for mode in given.modes if mode not in _MODES and "=" not in mode]:
        parser.error(f"{unknown[0]} is not one of {modes}")
    with offline(), tempfile.TemporaryDirectory() as folder:
        hospitals.generate(data := Path(folder))
        print("| Nodes | Seconds | Exchanges | Share of the release's time |\n|---|---|---|---|")
        release, exchanges = timed(given.release.resolve(), "flower-supernode", "default", data)
        print(f"| The release, `flower-supernode` | {release:.1f} | {exchanges} | 1 |", flush=True)
        for mode in given.modes:
            seconds, exchanges = timed(ROOT, "fedfreq supernode", mode, data)
            figures = f"{seconds:.1f} | {exchanges} | {seconds / release:.2f}"
            print(f"| `fedfreq supernode`, {mode} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
