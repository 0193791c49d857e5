"""What `trialyard start` and `stop` make of their input, before any node starts."""

from contextlib import closing

import pytest
from click.testing import CliRunner

from trialyard.cli import cluster as commands
from trialyard.cli.pairs import read_pairs
from trialyard.manager.store import STOPPED, Store
from trialyard.model.errors import InvalidRequestError
from trialyard.node.home import HEAD_CLAIM, Home
from trialyard.node.lifecycle import stop_nodes
from trialyard.node.settings import parse_address
from trialyard.userfiles.cluster_file import read_config


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_HOME", str(tmp_path / "home"))
    return Home()


@pytest.mark.parametrize("text", ['{"a": 1, "b": 2}', "a=1,b=2", " a = 1 , b=2.0, "])
def test_resources_are_json_or_pairs(text):
    assert read_pairs(text, "--resources", numbers=True) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--resources", "{a100: 2}"], "what arrived is '{a100: 2}'"),
        (["--resources", "{a100: 2}"], "--resources a=1,b=2"),
        (["--resources", "a=1,a=2"], "names 'a' twice"),
        (["--resources", "a=0.5"], "whole number"),
        (["--num-gpus", "1.5"], "whole number"),
        (["--num-cpus", "nan"], "num_cpus"),
        (["--object-store-memory", "1MiB"], "Ray needs 75 MiB"),
        (["--node-name", "../up"], "A node's name"),
        (["--node-ip-address", "0.0.0.0"], "not one of its addresses"),
        (["--port", "7400", "--ray-port", "7400"], "--port and --ray-port are both 7400"),
    ],
)
def test_a_bad_flag_is_refused_with_its_cause_and_nothing_is_made(home, flags, cause):
    error = CliRunner().invoke(commands.start, ["--head", *flags]).exception
    assert isinstance(error, InvalidRequestError)
    assert cause in str(error)
    assert not home.path.exists()


def test_a_jobs_token_cannot_be_a_heads(home, monkeypatch):
    monkeypatch.setenv("TRIALYARD_TOKEN", "job-7." + "0" * 64)
    assert "that of job-7" in str(CliRunner().invoke(commands.start, ["--head", "--port", "0"]).exception)


@pytest.mark.parametrize("flags", [[], ["--head", "--address", "a:1"], ["--address", "a:1", "--port", "1"]])
def test_a_node_is_a_head_or_joins_one(home, flags):
    assert CliRunner().invoke(commands.start, flags).exit_code == 2


def test_an_address_gets_the_default_port_and_takes_no_scheme():
    assert parse_address(" head.example ") == "head.example:7400"
    for address in ("ray://head:7400", "head:0", "head:70000", ""):
        with pytest.raises(InvalidRequestError, match="HOST:PORT"):
            parse_address(address)


def test_a_config_saved_on_windows_reads_as_any_other_and_a_misspelt_key_names_its_line(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_bytes(b"\xef\xbb\xbfqueues:\r\n  research: {guarantee: {GPU: 4}}\r\n")
    assert read_config(path)["queues"] == {"research": {"guarantee": {"GPU": 4}}}
    path.write_text("queues:\n  research:\n    wieght: 2\n")
    with pytest.raises(InvalidRequestError, match=r"(?s)3.*wieght.*weight"):
        read_config(path)


def test_a_token_file_may_have_been_saved_by_an_editor(home):
    home.create()
    home.token_file.write_bytes(b"\xef\xbb\xbfsecret\r\n")
    assert home.token() == "secret"


def test_nothing_runs_under_a_home_that_does_not_exist(home):
    assert (home.is_running("head"), home.address(), stop_nodes(home)) == (False, None, [])
    assert not home.path.exists()


def test_stop_leaves_word_in_the_managers_store_unless_a_head_is_using_it(home):
    def is_noted():
        with closing(Store(home.manager_store)) as store:
            return store.record(STOPPED) is not None

    home.create()
    home.manager_store.touch()
    (home.path / "nodes" / "torn.json").touch()
    with home.claim(HEAD_CLAIM):
        stop_nodes(home)
        assert not is_noted()
    stop_nodes(home)
    assert is_noted()


def test_a_bad_queue_setting_is_named_with_its_own_line(tmp_path):
    (config := tmp_path / "cluster.yaml").write_text("queues:\n  a:\n    weight: 2\n  b:\n    weight: -1\n")
    with pytest.raises(InvalidRequestError, match=r"cluster\.yaml:5: queues\.b\.weight"):
        read_config(config)
