import resource
import tempfile

import pytest

from support.slot import Slot
from trialyard import processes


@pytest.fixture
def open_slot(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRIALYARD_SCRATCH", tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("TRIALYARD_NODE_NAME", "a")
    # A slot finds what a trial has left behind by a mark that it inherits from its node.
    unmarked, opened = resource.getrlimit(processes._RLIMIT_LOCKS), []
    processes.set_mark(processes.Mark(processes.new_family(), processes.lease_tag(1)))
    yield lambda *given, **rules: opened.append(Slot(tmp_path, *given, **rules)) or opened[-1]
    resource.setrlimit(processes._RLIMIT_LOCKS, unmarked)
    for slot in opened:
        slot.close()
