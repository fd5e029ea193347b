"""Starts or joins Ray so that it calls no other host, copies no files and leaves no process."""

import faulthandler
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from fedfreq.errors import InputError
from fedfreq_simulations.offline import LOOPBACK, SWITCHES

# Each worker has one core, where a low priority would only starve it.
_TUNING = {"RAY_worker_niceness": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_OWN: dict[str, Any] = {"include_dashboard": False, "object_store_memory": 256 << 20}
_DASHBOARD_PORTS = ("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port")


def ray_installed() -> bool:
    """Flower leaves Ray out where it has no build, such as on the newest Python."""
    return find_spec("ray") is not None


@contextmanager
def ray_session(address: str | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected. What this starts, it stops; a running Ray is reused."""
    if not ray_installed():
        raise InputError("Ray is not installed: install it, or use --engine local")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    with ExitStack() as stack:
        handlers: dict[int, Any] = {n: signal.getsignal(n) for n in signal.valid_signals()}
        stack.callback(_restore, handlers)
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        stack.enter_context(patch.dict(os.environ, _TUNING))
        import ray

        # Ray reads two of the switches once, when it is imported, which may have been long ago.
        constants = "ray._private.ray_constants"
        stack.enter_context(patch(f"{constants}.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        if not address:
            stack.enter_context(patch(f"{constants}.ENABLE_RAY_CLUSTER", False))
        os.environ.update({k: v for k, v in SWITCHES.items() if not (address and k in LOOPBACK)})
        stack.callback(ray.shutdown)
        _connect(ray, address)
        _restore({number: handler for number, handler in handlers.items() if callable(handler)})
        yield ray


def _connect(ray: Any, address: str | None) -> None:
    try:
        if address and (server := urlsplit(f"//{address.split('//')[-1]}")).port:
            # Ray itself would retry for many minutes.
            socket.create_connection((server.hostname, server.port), timeout=10).close()
        with _lean(ray):
            ray.init(address or "local", logging_level=logging.ERROR, **({} if address else _OWN))
    except (OSError, ValueError) as error:
        failed = f"reach Ray at {address}" if address else "start Ray"
        raise InputError(f"cannot {failed}: {error}") from error


@contextmanager
def _lean(ray: Any) -> Iterator[None]:
    """Leave out the processes that only serve the dashboard and the autoscaler. No option does.

    With the dashboard off, Ray's API server only gathers usage statistics. Even with those off, it
    asks the cloud metadata addresses who hosts it.
    """
    start, node = ray._private.services.start_ray_process, ray._private.services.get_node

    def get_node(address: str, node_id: str) -> Any:
        """Ray itself looks only once a second whether the raylet has come up."""
        registry, until = ray._raylet.GcsClient(address=address), time.monotonic() + 1
        while not registry.get_all_node_info() and time.monotonic() < until:
            time.sleep(0.01)
        return node(address, node_id)

    def start_process(command: list[str], kind: str, *rest: Any, **named: Any) -> Any:
        if kind == "raylet" and sys.platform == "linux":
            command = _with_tethered_agents(command)
        return start(command, kind, *rest, **named)

    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.services.start_ray_process", start_process),
        patch("ray._private.services.get_node", get_node),
    ):
        yield


def _with_tethered_agents(raylet: list[str]) -> list[str]:
    """Left alone, the raylet's two agents outlive it by minutes when it is killed.

    It insists on an agent for the dashboard, so that one idles, and its ports are -1 for "unused".
    The one for runtime environments takes a second to start, so it starts when it is first needed.
    Of a repeated flag, the last counts.
    """
    script = str(Path(__file__).with_name("tether.py"))
    tether = subprocess.list2cmdline([sys.executable, "-I", "-S", script])
    needed = "--runtime_env_agent_command="
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    placed = (re.sub(r"(runtime.env.agent.port)=0", rf"\1={port}", word) for word in raylet)
    return [
        *(word.replace(needed, f"{needed}{tether} {port} ", 1) for word in placed),
        f"--dashboard_agent_command={tether}",
        *(f"--{unused}=-1" for unused in _DASHBOARD_PORTS),
    ]


def _restore(handlers: dict[int, Any]) -> None:
    """Python's own handlers are set again even if they look unchanged: Ray replaces some in C."""
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            if callable(handler) or handler not in (None, signal.getsignal(number)):
                signal.signal(number, handler)
