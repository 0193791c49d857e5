"""Prints as JSON, for each case, what its dry run shows or raises, and the warnings that it logs."""

import json
import logging
import sys
from dataclasses import replace

from torchx import specs
from torchx.components import dist, utils
from torchx.runner import get_runner

ROLE = specs.Role("main", "", entrypoint="true", resource=specs.Resource(1, 0, 100))


def app(**changes):
    return specs.AppDef("app", [replace(ROLE, **changes)])


def ddp(**arguments):
    return dist.ddp("it's {x}", script="train.py", **{"cpu": 1, "memMB": 100} | arguments)


CASES = {
    "echo": (utils.echo(), {}),
    "options": (app(), {"cfg": "queue=capped,priority=5,grace_period=2.5,adaptive=true"}),
    "whole seconds": (app(), {"cfg": {"grace_period": 3}}),
    "ddp": (ddp(j="2x2", max_retries=2), {}),
    "workers": (ddp(j="1x2"), {"cfg": "grace_period=90"}),
    "one node": (ddp(j="1x1"), {}),
    "static": (ddp(j="2x1", rdzv_backend="static", rdzv_port=1234), {}),
    "range": (ddp(j="1:3x1"), {}),
    "named": (utils.sh("true", h="cpu.nano"), {}),
    "labels": (app(resource=specs.Resource(1, 1, -1, {"zone": "west"}, {"a100": 1})), {}),
    "workspace": (app(), {"workspace": "."}),
    "placeholder": (app(image="dummy", port_map={"board": 6006}), {"workspace": "."}),
    "misspelt option": (app(), {"cfg": "prority=5"}),
    "not a flag": (app(), {"cfg": "adaptive=maybe"}),
    "queue": (app(), {"cfg": "queue=nowhere"}),
    "priority": (app(), {"cfg": "queue=capped,priority=6"}),
    "limit": (ddp(j="4x1"), {"cfg": "queue=capped"}),
    "too large": (utils.sh("true", h="gpu.xlarge"), {}),
    "fixed range": (ddp(j="1:3x1"), {"cfg": "adaptive=false"}),
    "roles": (specs.AppDef("app", [ROLE, replace(ROLE, name="server")]), {}),
    "mounts": (ddp(mounts=["type=bind", "src=/data", "dst=/data"]), {}),
    "image": (utils.echo(image="python:3.11"), {}),
    "image under a workspace": (utils.echo(image="python:3.11"), {"workspace": "."}),
    "policy": (app(num_replicas=2, max_retries=1, retry_policy=specs.RetryPolicy.REPLICA), {}),
    "capability": (app(resource=specs.Resource(1, 0, 100, {"fast": True})), {}),
    "backend": (ddp(j="2x1", rdzv_backend="etcd"), {}),
    "devices": (app(env={"CUDA_VISIBLE_DEVICES": "0"}), {}),
    "remote workspace": (app(), {"workspace": "memory://project"}),
}

found, warnings = {}, []
handler = logging.Handler()
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("trialyard_torchx").addHandler(handler)
with get_runner() as runner:
    for name, (each, arguments) in CASES.items():
        try:
            if isinstance(text := arguments.get("cfg"), str):
                arguments["cfg"] = runner.scheduler_run_opts("trialyard").cfg_from_str(text)
            info = runner.dryrun(each, "trialyard", **arguments)
            variables = (f"{name}={value}" for name, value in info.request.runtime_env["env_vars"].items())
            shown = " ".join([*str(info).split(), *variables])
        except Exception as error:
            shown = f"{type(error).__name__}: {error}"
        found[name] = {"shown": shown, "warnings": warnings.copy()}
        warnings.clear()
assert "ray" not in sys.modules
print(json.dumps(found))
