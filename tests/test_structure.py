"""The shape of the source: no circle of imports, no two classes of one name, a light import."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PACKAGES = ("fedfreq", "fedfreq_strategies", "fedfreq_simulations")


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_share_a_name():
    files = [
        p for top in ("fedfreq", "strategies", "simulations") for p in (ROOT / top).rglob("*.py")
    ]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_import_fedfreq_is_lazy_and_a_node_loads_no_estimator_or_simulation():
    program = (
        "import sys, fedfreq; print(*sys.modules); fedfreq.attach;"
        "import fedfreq.protocols.sketch.protocol, fedfreq.protocols.local.pckv;"
        "print(*sys.modules)"
    )
    bare, node = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert not {"numpy", "flwr"} & set(bare.split())
    assert not {"scipy", "fedfreq.simulation"} & set(node.split())
