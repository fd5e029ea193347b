"""What the Flower guides quote is what the examples and the node's policy say."""

import json
import re
from dataclasses import asdict

from flower_harness import EXAMPLES, ROOT

from fedfreq.privacy.policy import Policy


def test_each_quoted_block_comes_from_one_tested_example():
    sources = [path.read_text().replace("  # fedfreq", "") for path in EXAMPLES.glob("*/*.py")]
    page = (ROOT / "docs/existing-apps.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    for block in blocks:
        assert any(set(block.splitlines()) <= set(text.splitlines()) for text in sources), block


def test_the_guide_lists_every_limit_with_its_default():
    page = (ROOT / "docs/deployment.md").read_text()
    rows = re.findall(r"^\| `(\w+-[a-z]+)` \| `([^`]+)` \|", page, re.MULTILINE)
    assert {key.replace("-", "_"): json.loads(value) for key, value in rows} == asdict(Policy())
