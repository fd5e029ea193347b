"""The Flower guides' commands run, and what they quote is what the code says."""

import json
import re
import shutil
import ssl
from contextlib import closing
from dataclasses import asdict
from http.client import HTTPSConnection

import pytest
from flower_harness import EXAMPLES, ROOT, Federation, free_port, run_json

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
    rows = re.findall(r"^\| `([a-z-]+)` \| `([^`]+)` \|", page, re.MULTILINE)
    assert {key.replace("-", "_"): json.loads(value) for key, value in rows} == asdict(Policy())


def follow(flower, page, own):
    """Run a page's bash blocks, with the test's ``own`` folder and ports."""
    script = "".join(re.findall(r"^```bash\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    script = re.sub("|".join(own), lambda found: str(own[found[0]]), script)
    # The shell outlives a command that fails, so that its jobs are ended with it.
    shell = f"trap 'echo ENDED $?; wait' EXIT; set -e; cd '{ROOT}'\n{script}"
    guide = flower.start("shell", "bash", "-c", shell)
    guide.wait_for("ENDED")
    assert "ENDED 0" in guide.log, guide.log


@pytest.mark.slow
def test_the_tutorials_commands_run(tmp_path):
    with Federation(tmp_path) as flower:
        own = {"/tmp/tutorial": tmp_path / "tutorial", "8000": free_port()}
        follow(flower, (ROOT / "docs/tutorial.md").read_text(), own)
    found, deployed = (run_json(tmp_path / "tutorial" / out) for out in ("found", "deployed"))
    assert (found["private"], found["protocol"]) == (True, "discovery")
    assert found["items"] > 5
    assert (deployed["trust_mode"], deployed["nodes_counted"]) == ("whole-noise", 3)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nginx"), reason="the guide's server needs nginx")
def test_the_four_hospitals_commands_run_and_keep_strangers_out(tmp_path):
    page = (ROOT / "docs/deployment.md").read_text().partition("## Four hospitals")[2]
    folder, inner, outer = tmp_path / "hospitals", free_port(), free_port()
    own = {"/tmp/hospitals": folder, "8000": inner, "8443": outer}

    def status(port, path):
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        with closing(HTTPSConnection("127.0.0.1", port, context=trust)) as connection:
            connection.request("POST", path, b"", {"content-type": "application/protobuf"})
            return connection.getresponse().status

    with Federation(tmp_path) as flower:
        follow(flower, page, own)
        for info in (run_json(folder / out) for out in ("counts", "means", "ages", "quantiles")):
            assert (info["trust_mode"], info["nodes_counted"]) == ("roster", 4)

        assert status(inner, "/v1/control/list-runs") == 200
        for path in ("control/list-runs", "fleet/../control/list-runs", "runtime/pull-messages"):
            assert status(outer, f"/v1/{path}") == 403
        assert status(outer, "/v1/fleet/pull-messages") == 401
        link = ("--superlink", f"127.0.0.1:{outer}", "--root-certificates", folder / "ca.crt")
        key = tmp_path / "key"
        flower.start("keys", "ssh-keygen", "-t", "ecdsa", "-b", 384, "-N", "", "-f", key).finish()
        for flags in ((), ("--auth-supernode-private-key", key)):
            stranger = flower.start("stranger", "fedfreq", "supernode", *link, *flags)
            stranger.wait_for("Failed to initialize the connection")
            assert stranger.process.wait() == 1
