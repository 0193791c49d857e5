"""Runs apps by TorchX's Python API, in a folder whose .torchxignore names its `left-out.txt`."""

import os
import sys
import time
from pathlib import Path

from torchx import specs
from torchx.components import utils
from torchx.runner import get_runner
from torchx.schedulers.api import Stream
from torchx.specs import AppState, macros

password = os.environ["PASSWORD"]
SCRIPT = 'echo "$1 $GREETING on $(printenv "$2") with $CUDA_VISIBLE_DEVICES"; ls "$3"; echo oops >&2'
Path("greet").write_text(f"#!/bin/sh\n{SCRIPT}\n")
Path("greet").chmod(0o755)
role = specs.Role(
    "greeter",
    "",
    entrypoint="greet",
    args=[f"{{args}} $$HOME {macros.app_id}", macros.rank0_env, macros.img_root],
    env={"GREETING": f"{password} {macros.replica_id}"},
    num_replicas=2,
    resource=specs.Resource(cpu=1, gpu=1, memMB=100),
)
workspace = "."
if hasattr(specs, "Workspace"):
    workspace = specs.Workspace({"greet": "", ".torchxignore": "", "left-out.txt": ""})

with get_runner() as runner:
    greeter = runner.run(specs.AppDef("my app/1", [role]), "trialyard", workspace=workspace)
    failing = runner.run(utils.sh("sh", "-c", "echo tried; exit 3", memMB=100, max_retries=1), "trialyard")
    large = utils.sh("true", cpu=99, memMB=100)
    waiting = runner.run(large, "trialyard", {"node_wait_timeout": 600, "priority": -1})

# Another runner, which knows the apps only from the head.
with get_runner() as runner:
    status = runner.status(waiting)
    assert (status.state, runner.describe(waiting).roles[0].resource.cpu) == (AppState.PENDING, 99), status
    assert "99 CPU" in status.msg, status
    runner.cancel(waiting)
    assert runner.status(waiting).state == AppState.CANCELLED

    app_id = specs.parse_app_handle(greeter).app_id
    for number in (0, 1):
        first, listed = runner.log_lines(greeter, "greeter", number, should_tail=True, streams=Stream.STDOUT)
        assert first == f"{{args}} $HOME {app_id} {password} {number} on 127.0.0.1 with {number}\n", first
        assert listed == "greet\n", listed
    assert list(runner.log_lines(greeter, "greeter", 1, streams=Stream.STDERR)) == ["oops\n"]
    assert sorted(runner.log_lines(greeter, "greeter", 1, regex="^(oo|gr)")) == ["greet\n", "oops\n"]
    status = runner.wait(greeter, wait_interval=0.1)
    assert (status.state, status.num_restarts) == (AppState.SUCCEEDED, 0), status
    assert [each.hostname for each in status.roles[0].replicas] == ["worker", ""], status
    (described,) = runner.describe(greeter).roles
    assert (described.args, described.resource, described.env) == (role.args, role.resource, {}), described

    status = runner.wait(failing, wait_interval=0.1)
    assert (status.state, status.num_restarts) == (AppState.FAILED, 1), status
    assert "status 3" in status.format(), status
    assert list(runner.log_lines(failing, "sh")) == ["tried\n", "tried\n"]

    for asked, named in (({"k": 2}, "no replica greeter/2"), ({"since": time.time()}, "since")):
        try:
            runner.log_lines(greeter, "greeter", **asked)
        except Exception as error:
            assert named in str(error), error
        else:
            sys.exit(f"{asked} was not refused.")

    listed = {each.app_handle: each.state for each in runner.list("trialyard")}
    states = [listed[each] for each in (greeter, failing, waiting)]
    assert states == [AppState.SUCCEEDED, AppState.FAILED, AppState.CANCELLED], listed
    assert runner.status("trialyard://torchx/no-such-app") is None
    if hasattr(runner, "delete"):
        runner.delete(failing)
        assert runner.status(failing) is None
print(app_id)
