"""The bundle that `flwr run .` builds, and the checks that its ServerApp makes first."""

import io
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from flower_harness import ROOT, run_json
from flwr.app import Context, RecordDict
from flwr.cli.build import build_fab_from_disk

from fedfreq.errors import FedfreqError
from fedfreq.options import Options
from fedfreq_strategies.server_app import app

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]


def test_the_run_config_leaves_every_option_at_its_default():
    assert Options.of({k: v for k, v in CONFIG.items() if k not in ("data", "out")}) == Options()


@pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # Flower's own use of pathspec
def test_the_bundle_is_small_and_whole_whatever_lies_in_the_checkout(tmp_path):
    checkout = tmp_path / "0_my copy.v2"
    for name in ("fedfreq", "strategies"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    clean = build_fab_from_disk(checkout)
    assert len(clean) < 10 << 20
    deep = "lib/python3/site-packages/a/b/c/d/e/f/g/h/i.py"  # Flower refuses so deep a path
    strays = ["out/run.json", "results/run.json", "env/lib/fedfreq/users.py", "patients.json"]
    for stray in (*strays, f".venv/{deep}"):
        (checkout / stray).parent.mkdir(parents=True, exist_ok=True)
        (checkout / stray).write_text("{}")
    assert build_fab_from_disk(checkout) == clean

    zipfile.ZipFile(io.BytesIO(clean)).extractall(tmp_path / "bundle")
    script = (
        "import importlib, pathlib, sys\n"
        "sys.modules['fedfreq_strategies'] = sys.modules['fedfreq_simulations'] = None\n"
        "for path in pathlib.Path().rglob('[!_]*.py'):\n"
        "    module = importlib.import_module('.'.join(path.with_suffix('').parts))\n"
        "    assert path.samefile(module.__file__), module\n"
        "print(len(sys.modules['fedfreq.data.builtin'].domain('names', None)))\n"
    )
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "bundle", capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert int(ran.stdout) > 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out": "results"}, "out must be an absolute path"),
        ({"out": os.devnull + "/results"}, "cannot write to"),
        ({"resume": True}, "there is no run to resume"),
        ({"domain": "data"}, "--domain data is for simulations"),
        ({"data": "names"}, "leave data unset"),
        ({"domain": "codes.txt"}, "domain must be an absolute path"),
        ({"user": "patient"}, "user belongs to each node's --node-config"),
        ({"value": "result"}, "value belongs to each node's --node-config"),
        ({"dropout": 0.1}, "dropout belongs to simulations"),
        ({"value-range": 600}, "two finite numbers"),
        ({"protocol": "skech"}, "skech"),
    ],
)
def test_a_bad_run_config_fails_before_any_node_is_asked(tmp_path, settings, message):
    config = CONFIG | {"out": str(tmp_path), "domain": "names"} | settings
    no_grid = object()
    with pytest.raises(FedfreqError, match=f"FAILED: .*{message}"):
        app(no_grid, Context(1, 0, {}, RecordDict(), config))
    if not settings.keys() & {"out", "resume"}:
        assert run_json(tmp_path)["status"] == "failed"
