"""Scripts as users write them, each a process of its own."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

import trialyard as ty
from support.cluster import cli, job, wait_until


def test_modules_beside_the_script_are_shipped_and_stored(cluster, drivers, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").write_text("FACTOR = 3")
    (tmp_path / "model.py").write_text(
        "import os, time\n"
        "def train(config):\n"
        "    import tools\n"
        "    while not os.path.exists('go'): time.sleep(0.1)\n"
        "    return {'value': tools.FACTOR * config['x'], 'file': tools.__file__}\n"
    )
    driver = drivers.start(
        cluster.env,
        """
        import model, trialyard as ty
        ty.run(model.train, param_space={"x": 2}, name="shipped", storage_path=".", resources={"a100": 1})
        """,
    )
    wait_until(lambda: (job(cluster, "shipped") or {}).get("running"), "the trial to start")
    driver.kill()
    driver.wait()
    for gone in ("model.py", "tools/__init__.py"):
        (tmp_path / gone).unlink()
    (tmp_path / "go").touch()
    cli(cluster.env, "resume", tmp_path / "shipped", cwd=tmp_path / "tools")
    metrics = ty.load("shipped").trials[0].metrics
    assert metrics["value"] == 6
    assert not metrics["file"].startswith(str(tmp_path))


def test_a_function_with_no_file_works_as_in_a_notebook(cluster):
    source = """
import trialyard as ty
k = 4
def f(c): return {'v': k}
print(ty.run(f, verbose=0).trials[0].metrics['v'])
"""
    done = subprocess.run(
        [sys.executable, "-"], input=source, env=os.environ | cluster.env, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("4\n", "")


def test_a_terminal_shows_a_live_table(cluster):
    source = """
import time, trialyard as ty
def train(config):
    for step in range(10):
        ty.report({"loss": config["x"] / (step + 1)})
        time.sleep(0.15)
space = {"x": ty.grid_search([1, 2])}
ty.run(train, param_space=space, metric="loss", mode="min", name="[b]live", max_concurrent_trials=1)
"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    env = os.environ | cluster.env | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", source], env=env, stdout=theirs) as driver:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert driver.returncode == 0
    for words in ("[b]live", "1/2 done, 1 running", "Best: loss=0.1", "In use: 1 CPU of", "reports"):
        assert words in shown.decode()


@pytest.mark.slow
def test_a_tensor_reaches_a_driver_without_torch_as_a_number(cluster, drivers):
    driver = drivers.start(
        cluster.env,
        """
        import sys, trialyard as ty
        def train(config):
            import torch
            return {"loss": torch.ones(1, requires_grad=True).sum() / 2}
        print(repr(ty.run(train, verbose=0).trials[0].metrics["loss"]), "torch" in sys.modules)
        """,
    )
    assert driver.finish() == "0.5 False\n"


@pytest.mark.slow
def test_a_request_waits_for_nodes_that_have_not_joined_and_says_so(drivers):
    with ty.LocalCluster([{"num_cpus": 1}]) as own:
        driver = drivers.start(
            own.env,
            """
            import trialyard as ty
            where = lambda config: {"node": ty.get_context().node_name}
            print(ty.run(where, resources={"late": 1}, options={"node_wait_timeout": 200}).trials[0].metrics)
            """,
        )
        wait_until(lambda: "join" in driver.output, "the driver to say what it waits for")
        own.add_node(name="newcomer", num_cpus=1, resources={"late": 1})
        assert "'node': 'newcomer'" in driver.finish()
        with pytest.raises(ty.InfeasibleError, match="never"):
            ty.run(
                abs, resources={"never": 1}, options={"node_wait_timeout": 1}, storage_path=driver.log.parent
            )
