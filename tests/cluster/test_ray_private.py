"""Each private name of Ray's that engine/ray_private.py leans on. An upgrade of Ray should fail here
first.
"""

import ast
import inspect
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import ray
from ray._private.node import Node
from ray._private.runtime_env.py_modules import PyModulesPlugin
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import trialyard as ty
from support.cluster import wait_until
from trialyard.engine import package_cache, ray_private
from trialyard.engine.driver import Package
from trialyard.engine.group import Group


def python(source, env):
    """`env` takes the place of what this process's attachment has set."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    done = subprocess.run([sys.executable, "-c", source], env=plain | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_api_server_that_calls_out_starts_only_through_the_method_that_we_replace():
    functions = [n for n in ast.walk(ast.parse(inspect.getsource(Node))) if isinstance(n, ast.FunctionDef)]
    starters = [each.name for each in functions if "services.start_api_server" in ast.unparse(each)]
    assert starters == ["start_api_server"]


def test_ray_knows_every_setting_that_we_give_its_head():
    program = Path(ray._private.services.GCS_SERVER_EXECUTABLE).read_bytes()
    assert [name for name in ray_private.SYSTEM_CONFIG if name.encode() not in program] == []


def test_resources_by_node_gives_each_nodes_total_and_the_shares_of_groups(cluster):
    with ty.reserve({"cpu": 1, "a100": 1}):

        def shares():
            totals, available = ray_private.resources_by_node()
            (worker,) = [node for node, total in totals.items() if total.get("a100") == 2]
            return available[worker].get("a100") == 1 and [n for n in totals[worker] if "a100_group_" in n]

        assert len(wait_until(shares, "the group's shares")) == 2


def test_groups_that_are_removed_as_soon_as_they_are_made_leave_nothing_held(cluster):
    (node,) = [each["NodeID"] for each in ray.nodes() if each["NodeName"] == "worker"]
    for number in range(100):
        group = Group(10**9 + number, [{"a100": 0.01}])
        group.create([node])
        group.remove()
    whole = Group(10**9 + 100, [{"a100": 1}, {"a100": 1}])
    whole.create([node, node])
    try:
        wait_until(whole.is_honoured, "a group that needs all of the resource")
    finally:
        whole.remove()


def test_a_worker_runs_the_hook_that_the_variable_names_and_imports_a_published_package(cluster):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as modules:
        modules.writestr("shipped.py", "import os\ndef hook(): os.environ['HOOKED'] = 'yes'\n")
    hook = {"env_vars": {ray_private.SETUP_HOOK_VARIABLE: "shipped.hook"}}

    @ray.remote(num_cpus=0, runtime_env=Package(archive.getvalue()).publish() | hook)
    def hooked():
        return os.environ.get("HOOKED")

    assert ray.get(hooked.remote()) == "yes"


def test_our_check_sees_each_task_that_is_sent_into_a_group(cluster, monkeypatch):
    module = sys.modules["ray.util.placement_group"]
    monkeypatch.setattr(module, "_validate_resource_shape", module._validate_resource_shape)

    def refuse(group, resources):
        raise LookupError(group.bundle_specs, resources["CPU"])

    ray_private.before_scheduling_in_group(refuse)
    group = ray.util.placement_group([{"CPU": 1}])
    try:
        task = ray.remote(num_cpus=0.5, scheduling_strategy=PlacementGroupSchedulingStrategy(group))(
            lambda: 0
        )
        with pytest.raises(LookupError) as seen:
            task.remote()
    finally:
        ray.util.remove_placement_group(group)
    assert seen.value.args == ([{"CPU": 1}], 0.5)


def test_every_way_to_reach_for_a_cluster_is_diverted(cluster):
    source = """
import ray
from trialyard.engine import ray_private

def leave(*_, **__):
    raise LookupError

ray_private.instead_of_connecting(leave, leave)
task = ray.remote(lambda: 0)
for reach in (ray.init, ray.is_initialized, ray.nodes, task.remote, lambda: ray.put(0), ray.get_gpu_ids):
    try:
        reach()
    except LookupError:
        print("diverted")
"""
    # Should a call get past, it finds this cluster, and starts no head of its own.
    assert python(source, cluster.env | {"RAY_ENABLE_AUTO_CONNECT": "1"}) == ["diverted"] * 6


@pytest.mark.slow
def test_ray_refuses_a_wrong_token_and_connect_takes_up_a_new_one(cluster):
    source = f"""
import os, ray, sys
from ray._raylet import GcsClient
from trialyard.engine import ray_private

address = {cluster.env["RAY_ADDRESS"]!r}
try:
    GcsClient(address=address).internal_kv_get(b"key", timeout=30)
except ray.exceptions.AuthenticationError:
    print("refused")
os.environ["RAY_AUTH_TOKEN"] = os.environ["RIGHT"]
ray_private.connect(address, "127.0.0.1", True)
assert sys.excepthook is sys.__excepthook__
print(ray.cluster_resources()["a100"])
"""
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "wrong", "RIGHT": cluster.env["TRIALYARD_TOKEN"]}
    assert [line for line in python(source, env) if line in ("refused", "2.0")] == ["refused", "2.0"]


def test_the_package_cache_removes_unused_packages_beyond_its_bound_and_none_in_use(tmp_path):
    plugin = PyModulesPlugin(str(tmp_path), None)
    cache, most = (
        package_cache.PackageCache(plugin),
        package_cache.CACHE_BYTES // package_cache.SMALLEST_CHARGE_BYTES,
    )
    for number in range(2 * most):
        folder = plugin._get_local_dir_from_uri(uri := f"gcs://_ray_pkg_{number}.zip")
        folder.mkdir()
        folder.with_suffix(".zip.lock").touch()
        cache.add(uri, 1)
        if number:
            cache.mark_unused(uri)
    assert len(list(folder.parent.iterdir())) == 2 * most
    assert "gcs://_ray_pkg_0.zip" in cache
