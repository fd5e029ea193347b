"""Starts a federation's programs on loopback, and ends them."""

import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

TESTS = Path(__file__).parent
ROOT = TESTS.parent
EXAMPLES = ROOT / "strategies" / "examples"
PATIENCE = 900  # seconds; it only ends a test that hangs


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pairs(config):
    """Flower's form of a config: key=value, with TOML values."""
    return " ".join(
        f"{key.replace('_', '-')}={json.dumps(value, default=str)}" for key, value in config.items()
    )


@dataclass
class Program:
    """A process with all its children, and their output."""

    process: subprocess.Popen
    output: Path

    @property
    def log(self):
        return self.output.read_text(errors="replace")

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + PATIENCE
        while True:
            ended = self.process.poll() is not None
            if self.log.count(text) >= times:
                return
            assert not ended, f"it ended before {text!r}:\n{self.log}"
            assert time.monotonic() < deadline, f"no {text!r} in:\n{self.log}"
            time.sleep(0.05)

    def finish(self):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(PATIENCE)
        assert self.process.returncode == 0, self.log
        return self.log

    def kill(self):
        """As a power cut would. A SuperLink's children are not in its process group."""
        if self.process.returncode is None:
            first = psutil.Process(self.process.pid)
            for process in [first, *first.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class Federation:
    """A SuperLink, its SuperNodes and the `flwr` command, each with its own home in ``folder``."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.programs = []
        self.nodes = {}
        self.link = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for program in reversed(self.programs):
            program.kill()

    def start(self, home, *command):
        folder = self.folder / home
        folder.mkdir(exist_ok=True)
        environment = os.environ | {
            "FLWR_HOME": str(folder),
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Flower starts many processes
        output = self.folder / f"{len(self.programs)}-{home}.log"
        with output.open("wb") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        self.programs.append(Program(process, output))
        return self.programs[-1]

    def start_link(self, *flags):
        (self.folder / "analyst").mkdir(exist_ok=True)
        (self.folder / "analyst" / "config.toml").write_text(
            f"[superlink]\ndefault = 'test'\n"
            f"[superlink.test]\naddress = '127.0.0.1:{self.port}'\ninsecure = true\n"
        )
        address = ("--host", "127.0.0.1", "--port", self.port)
        self.link = self.start("link", "flower-superlink", "--insecure", *address, *flags)
        deadline = time.monotonic() + PATIENCE
        while True:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return
            assert self.link.process.poll() is None, self.link.log
            assert time.monotonic() < deadline, self.link.log
            time.sleep(0.1)

    def start_node(self, name, config, link_port=None, *, app=None, stock=False):
        """Under `fedfreq supernode`, or with ``stock`` under Flower's own."""
        program = ["flower-supernode"] if stock else ["fedfreq", "supernode"]
        program += ["--app", app] if app else []
        link = ("--insecure", "--superlink", f"127.0.0.1:{link_port or self.port}")
        own = ("--port", free_port(), "--node-config", pairs(config))
        self.nodes[name] = self.start(name, *program, *link, *own)

    def restart_node(self, name):
        """Kill the node, and start it again with the same home and arguments."""
        self.nodes[name].kill()
        self.nodes[name] = self.start(name, *self.nodes[name].process.args)
        self.nodes[name].wait_for("SuperNode ID")

    def release(self, name):
        """Let a node of faulty_node.py that has stalled go on."""
        (self.folder / name / "released").touch()

    def wait_for_nodes(self):
        for node in self.nodes.values():
            node.wait_for("SuperNode ID")

    def ledger(self, name):
        return self.folder / name / "fedfreq-ledger.sqlite"

    def flwr(self, *arguments):
        return self.start("analyst", "flwr", *arguments)

    def submit(self, app=ROOT, /, *, supernodes=None, **config):
        flags = ["--run-config", pairs(config)] if config else []
        if supernodes:
            flags += ["--federation-config", f"num-supernodes={supernodes}"]
        return self.flwr("run", app, "--stream", *flags)

    def run(self, app=ROOT, /, **config):
        """The log of a whole `flwr run`."""
        return self.submit(app, **config).finish()

    def last_status(self):
        runs = json.loads(self.flwr("ls", "--format", "json").finish())["runs"]
        return max(runs, key=lambda run: run["pending-at"])["status"]


@contextmanager
def recording_relay(port):
    """Yield a port that leads to ``port``, and a list of all that each connection sent there."""
    sent = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            sent.append(record := bytearray())
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as link:
                other = {self.request: link, link: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    if ready is self.request:
                        record += data
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_address[1], sent
        finally:
            server.shutdown()


def run_json(out):
    return json.loads((out / "run.json").read_text())
