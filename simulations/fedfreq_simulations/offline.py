"""Keeps Flower and Ray from calling hosts off this machine, as both do by default."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

LOOPBACK = {
    "RAY_ADDRESS": "local",  # or Ray joins whichever cluster was last started here
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}
SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` has Ray rebuild the environment in a copy
    **LOOPBACK,
}


@contextmanager
def offline() -> Iterator[None]:
    """For tests and benchmarks that start Flower's own runtime. Never run a user's code in it.

    Even with usage statistics off, Ray asks the cloud metadata addresses who hosts it, unless the
    home folder has a cluster config. So the processes started here get a scratch home with one,
    which is deleted afterwards.
    """
    with tempfile.TemporaryDirectory(prefix="fedfreq-", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        scratch = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
        with patch.dict(os.environ, SWITCHES | scratch):
            yield
