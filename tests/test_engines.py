"""The Ray grid: the same answers as in-process, no stray connection, no process left."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedfreq.errors import FedfreqError, InputError
from fedfreq.options import Options
from fedfreq.randomness import generator
from fedfreq_simulations import run
from fedfreq_simulations.grids.actors import RayGrid
from fedfreq_simulations.offline import SWITCHES
from fedfreq_simulations.studies import engines

# Ray leaves its log files and child handles open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
COMMAND = [sys.executable, "-m", "fedfreq_simulations.cli", "run", "names"]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("names", {"rounds": 2, "dropout": 0.05}),
        ("linear", {"domain": "discover", "max_length": 8}),
        ("linear", {"statistic": "distribution", "keys": 5}),
        ("linear", {"protocol": "privkvm", "aggregation": "plain"}),
    ],
)
def test_a_seeded_run_is_the_same_on_any_engine(ray, data, options):
    options = options | {"users": 4000, "nodes": 40, "seed": 5}
    local = run(data, engine="local", **options)
    for workers in (1, 3):
        on_ray = run(data, engine="ray", workers=workers, **options)
        assert on_ray.info["engine"] == "ray"
        assert on_ray.table() == local.table()


def test_any_app_runs_with_state_on_its_actor_and_its_own_randomness(ray):
    app = ClientApp()

    @app.train()
    def train(message, context):
        record = context.state.setdefault("mine", ConfigRecord({"calls": 0}))
        record["calls"] += 1
        reply = {"calls": record["calls"], "pid": os.getpid(), "draw": generator().random()}
        return Message(RecordDict({"reply": ConfigRecord(reply)}), reply_to=message)

    with RayGrid(app, 10, workers=2) as grid:
        messages = [Message(RecordDict(), node, "train") for node in [*grid.get_node_ids()] * 2]
        replies = [reply.content["reply"] for reply in grid.send_and_receive(messages)]
        assert sorted(reply["calls"] for reply in replies) == [1] * 10 + [2] * 10
        assert len({reply["draw"] for reply in replies}) == 20
        pids = {reply["pid"] for reply in replies}
        assert len(pids - {os.getpid()}) == 2
        neighbours = grid.send_and_receive(messages[:2])
        assert {reply.content["reply"]["pid"] for reply in neighbours} == pids

        os.kill(pids.pop(), signal.SIGKILL)
        with pytest.raises(FedfreqError, match="a Ray worker died"):
            grid.send_and_receive(messages)


def test_joining_a_running_cluster(ray, tmp_path):
    address = ray.get_runtime_context().gcs_address
    arguments = ["--nodes", "6", "--ray-address", address, "--out", tmp_path]
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    assert json.loads((tmp_path / "run.json").read_text())["engine"] == "ray"
    assert ray.get(ray.remote(lambda: 7).remote()) == 7  # and the cluster is left running


def test_a_cluster_that_is_not_there_is_a_quick_error(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        arguments = ["--ray-address", f"127.0.0.1:{unused.getsockname()[1]}", "--out", tmp_path]
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("Error: cannot reach Ray at")


WATCHER = """
import ipaddress, os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if str(host).removeprefix("::ffff:") not in ("127.0.0.1", "::1", "localhost", "None"):
        with open(os.environ["WATCHED"], "a") as log:
            print("blocked", host, file=log)
        raise OSError("blocked")

sys.addaudithook(watch)
with open(os.environ["WATCHED"], "a") as log:
    print("watching", file=log)
"""


def test_the_command_line_stays_on_this_machine_and_out_of_the_home_folder(tmp_path):
    """With none of the session's switches. Every Python process blocks and logs other hosts."""
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env |= {"HOME": str(home), "PYTHONPATH": path, "WATCHED": str(tmp_path / "log")}
    env |= {"MPLCONFIGDIR": os.path.join(os.environ["HOME"], "matplotlib")}  # noqa: PTH118
    arguments = ["--nodes", "6", "--engine", "ray", "--out", tmp_path / "out"]
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, env=env)
    log = (tmp_path / "log").read_text().splitlines()
    assert set(log) == {"watching"}
    assert len(log) > 3
    assert not list(home.iterdir())


@pytest.mark.parametrize(("target", "status"), [("group", 130), ("worker", 1)])
def test_ctrl_c_or_a_dead_worker_ends_cleanly(tmp_path, target, status):
    arguments = ["--nodes", "6000", "--rounds", "60", "--width", "100", "--out", tmp_path]
    with subprocess.Popen(
        [*COMMAND, *arguments, "--engine", "ray"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as command:
        while not (tmp_path / "rounds/round-00001.npz").exists():
            assert command.poll() is None
            time.sleep(0.05)
        children = psutil.Process(command.pid).children(recursive=True)
        if target == "group":
            os.killpg(command.pid, signal.SIGINT)
        else:
            next(child for child in children if "ray::NodeHost" in child.name()).kill()
        said = command.communicate()[1]
    assert command.returncode == status
    assert "Traceback" not in said
    assert outliving(children) == []
    assert json.loads((tmp_path / "run.json").read_text())["status"] in ("interrupted", "failed")
    with np.load(tmp_path / "rounds/round-00000.npz") as saved:
        assert len(saved["counted"]) == 100


def test_no_process_outlives_a_run_that_is_killed(tmp_path):
    arguments = ["--nodes", "6000", "--rounds", "60", "--width", "100", "--out", tmp_path]
    with subprocess.Popen([*COMMAND, *arguments, "--engine", "ray"]) as command:
        while not (tmp_path / "rounds/round-00000.npz").exists():
            assert command.poll() is None
            time.sleep(0.05)
        children = psutil.Process(command.pid).children(recursive=True)
        assert sum(child.cmdline()[1:3] == ["-I", "-S"] for child in children) == 2  # the agents
        command.kill()
    assert outliving(children) == []


AGENT = """
import os, time
from fedfreq_simulations.grids.session import ray_session

with ray_session() as ray:
    read = ray.remote(runtime_env={"env_vars": {"GIVEN": "yes"}})(lambda: os.environ["GIVEN"])
    print(ray.get(read.remote()), flush=True)
    time.sleep(600)
"""


def test_the_agent_for_runtime_environments_starts_when_needed_and_ends_with_the_session():
    with subprocess.Popen([sys.executable, "-c", AGENT], stdout=subprocess.PIPE) as command:
        said = command.stdout.readline()
        children = psutil.Process(command.pid).children(recursive=True)
        agents = [child for child in children if "RuntimeEnvAgent" in " ".join(child.cmdline()[:1])]
        command.kill()
    assert (said, len(agents)) == (b"yes\n", 1)
    assert outliving(children) == []


def outliving(processes):
    deadline = time.monotonic() + 20  # left to themselves, Ray's agents stay for a minute
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(running, processes))


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


SETTINGS = """
import json, os, sys
if sys.argv[1] == "first":
    import ray
from unittest.mock import patch
from fedfreq_simulations.grids.session import ray_session

def init(*arguments, **options):
    from ray._private import ray_constants, worker

    hook = "ray._private.runtime_env.uv_runtime_env_hook"
    with patch(f"{hook}._get_uv_run_cmdline", lambda: ["uv", "run", "fedfreq"]):
        with patch(f"{hook}.hook", lambda given: {"working_dir": "."}):
            copied = worker._maybe_modify_runtime_env(None, False)
    loopback = not ray_constants.ENABLE_RAY_CLUSTER
    print(json.dumps([copied, loopback, os.environ.get("RAY_USAGE_STATS_ENABLED")]))

for address in (None, "auto"):
    with patch("fedfreq_simulations.grids.session._connect", init), ray_session(address):
        pass
init()
"""


@pytest.mark.parametrize("imported", ["first", "by the session"])
def test_ray_copies_no_folder_under_uv_and_stays_on_loopback(imported):
    """The settings in force when Ray would start, and when it would join. It does neither."""
    env = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # the default on Linux
    said = subprocess.check_output([sys.executable, "-c", SETTINGS, imported], env=env)
    started, joined, afterwards = map(json.loads, said.splitlines())
    assert started == [None, True, "0"]
    assert joined == [None, False, "0"]
    assert afterwards == [{"working_dir": "."}, False, None]  # Ray's own ways


def test_without_ray_auto_stays_in_process_and_asking_for_it_is_an_error(fedfreq, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("fedfreq_simulations.running._RAY_REPAYS", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for options in ({}, {"workers": 2}):
        assert run("names", users=4000, nodes=5, **options).info["engine"] == "local"
    for number, asking in enumerate(["--engine ray", "--ray-address auto"]):
        status, _, said = fedfreq(f"run names --nodes 5 {asking} --out {number}")
        assert (status, said) == (
            2,
            "Error: Ray is not installed: install it, or use --engine local\n",
        )


@pytest.mark.parametrize("workers", [None, 2])
def test_without_ray_a_long_sweep_stays_in_process(monkeypatch, workers):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for limit in ("_RAY_REPAYS", "_GAUGE"):
        monkeypatch.setattr(engines, limit, -1)
    trials = [SimpleNamespace(imports=(), run=lambda paths: os.getpid())] * 4
    ended = engines.outcomes(trials, {}, Options(workers=workers))
    assert [outcome for _, outcome in ended] == [os.getpid()] * 4
    with pytest.raises(InputError, match="Ray is not installed"):
        next(engines.outcomes(trials, {}, Options(engine="ray")))
