import signal
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from fedfreq_simulations.offline import offline

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    """Before any test imports Flower or Ray, and for every process that a test starts."""
    stack = ExitStack()
    stack.enter_context(offline())
    config.add_cleanup(stack.close)


@pytest.fixture(scope="module")
def ray():
    from fedfreq_simulations.grids.actors import ray_session

    handler = signal.getsignal(signal.SIGTERM)
    with ray_session() as ray:
        yield ray
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.fixture
def fedfreq(monkeypatch, capsys, tmp_path):
    """Run the command in tmp_path, and return its status, output and errors."""
    from fedfreq_simulations import cli

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["fedfreq", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return (exit_.value.code or 0, *capsys.readouterr())

    return call
