from pathlib import Path
from textwrap import dedent

import pytest

from trialyard.release.suite import load_suite

TWO_TO_FOUR_NODES = """\
cloud_id: {{env["SOME_CLOUD_ID"]}}
head_node_type: {name: head_node, instance_type: m5.large}
worker_node_types:
  - {name: worker_node, instance_type: g4dn.xlarge, min_workers: 1, max_workers: 3}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into the current folder, which starts with a compute.yaml of two to four nodes."""
    (tmp_path / "release").mkdir()
    monkeypatch.chdir(tmp_path / "release")

    def write(name, content):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
        return path

    write("compute.yaml", TWO_TO_FOUR_NODES)
    return write


@pytest.fixture
def suite_of(write):
    return lambda content: load_suite([write("tests.yaml", content)])


@pytest.fixture
def real_files():
    folder = Path(__file__).resolve().parents[4] / "shared/data/ray-release-tests"
    if not folder.is_dir():
        pytest.skip("Ray's release-test files are not in ../shared/data")
    return folder
