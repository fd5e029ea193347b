"""The docs' Python examples run, their links lead somewhere, and the options agree everywhere."""

import pkgutil
import re
import sys
import tomllib
from pathlib import Path

import pytest

import fedfreq
from fedfreq.errors import InputError
from fedfreq.option import flag
from fedfreq.options import Options, built_in_options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A block whose first line is `# name.py` is a module that later blocks import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    for block in BLOCK.findall(page.read_text()):
        if module := re.match(r"# (\w+)\.py\n", block):
            (tmp_path / f"{module[1]}.py").write_text(block)
            sys.path_importer_cache.pop(str(tmp_path), None)
        else:
            exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_option_is_documented_and_can_be_set_in_flwr_run():
    manual = (ROOT / "docs/options.md").read_text()
    flags = {flag(name) for name in [*built_in_options(), "set"]}
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE))
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    own_grids = {"--engine", "--workers", "--ray-address"}
    assert {f"--{key}" for key in config} == flags - own_grids | {"--data", "--out"}


def test_options_read_what_flower_and_study_files_give():
    options = Options.of(
        {"value-range": "0 600", "epsilon": "inf", "users": 1e3, "item": 2, "seed": ""}
    )
    assert (options.value_range, options.users, options.item) == ((0, 600), 1000, "2")
    assert Options.of(options.as_json()) == options
    for bad in ({"value-range": 600}, {"value-range": "5 1"}, {"nodes": 2.5}, {"nodes": True}):
        with pytest.raises(InputError, match="must be"):
            Options.of(bad)
    with pytest.raises(InputError, match="did you mean 'max-items'"):
        Options.of({"max_item": 3})


def test_the_reference_lists_every_public_name_and_each_is_there():
    listed = re.findall(r"^\| `(fedfreq[\w.]+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert all(pkgutil.resolve_name(":".join(name.rsplit(".", 1))) for name in listed)
    for package in (
        fedfreq,
        *map(pkgutil.resolve_name, ("fedfreq_strategies", "fedfreq_simulations")),
    ):
        assert {f"{package.__name__}.{name}" for name in package.__all__} <= set(listed)
