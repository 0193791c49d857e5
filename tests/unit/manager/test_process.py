import socket

from support.manager import TOKEN, fetch
from trialyard import processes
from trialyard.children import Child
from trialyard.rpc.client import Client


def test_a_manager_that_is_started_again_moves_its_dashboard_if_the_port_was_taken_meanwhile(tmp_path):
    settings = {"family": processes.new_family(), "token": TOKEN, "queues": None}
    settings |= {"host": "127.0.0.1", "port": 0, "dashboard_host": "127.0.0.1", "dashboard_port": 0}
    settings |= {"store": str(tmp_path / "db"), "log": str(tmp_path / "log")}

    def run_once():
        manager = Child("trialyard.manager.main", settings)
        try:
            settings.update(manager.ready("The manager", 60))
            with Client(f"127.0.0.1:{settings['port']}", TOKEN) as client:
                url = client.cluster().dashboard_url
            assert fetch(url)[0] == 200
            return url
        finally:
            manager.stop()

    first = run_once()
    assert run_once() == first
    with socket.create_server(("127.0.0.1", settings["dashboard_port"])):
        assert run_once() != first
    assert "The dashboard cannot listen" in (tmp_path / "log").read_text()
