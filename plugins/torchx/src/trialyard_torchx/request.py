"""Turns an app into the arguments of `ty.submit`: one trial, whose replicas are those of the app's role."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchx.specs import AppDef, Resource, RetryPolicy, Role

import trialyard as ty
from trialyard.client.folders import working_dir
from trialyard.model.checks import whole_number
from trialyard.model.options import resolve_options
from trialyard.model.quantities import describe, format_bytes
from trialyard.model.resources import layout_of
from trialyard.model.runtime_env import checked_runtime_env
from trialyard.storage.folder import storage_folder
from trialyard.text import counted, table_lines
from trialyard_torchx import stored, torchrun, workspace
from trialyard_torchx.options import ADAPTIVE
from trialyard_torchx.replica import RANK0_PORT, ROLE_VARIABLE

_SHIPPING_ADVICE = "Name what the app does not need in .torchxignore, or pass --workspace ''."


@dataclass
class Request:
    name: str
    command: list[str]
    """Its macros are filled in by each replica."""
    resources: ty.Replicas
    adaptive: bool
    options: dict[str, Any]
    max_failures: int
    runtime_env: dict[str, Any]
    description: dict[str, Any]
    warnings: list[str]
    summary: list[list[str]] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join(table_lines(self.summary))


def request_of(app: AppDef, cfg: Mapping[str, Any]) -> Request:
    """Refuses what cannot be honoured. This needs no cluster."""
    role = _sole_role(app)
    _refuse_unsupported(role)
    # torchrun's `0:1` means an app that waits for its first node, as any does here.
    least = role.num_replicas if role.min_replicas is None else max(role.min_replicas, 1)
    options = {name: value for name, value in cfg.items() if value is not None}
    adaptive = options.pop(ADAPTIVE, least != role.num_replicas)

    fitted = torchrun.fitted(role.args, resolve_options(options).grace_period)
    arguments, env, warnings = fitted or (role.args, {}, _port_warnings(role))
    if warning := workspace.check_image(role.image):
        warnings.append(warning)
    variables = checked_runtime_env({"env_vars": env | role.env}).env_vars
    return Request(
        name=app.name,
        command=[role.entrypoint, *arguments],
        resources=_replicas(least, role.num_replicas, role.resource),
        adaptive=adaptive,
        options=options,
        max_failures=whole_number(role.max_retries, "max_retries"),
        runtime_env={
            "env_vars": {ROLE_VARIABLE + name: value for name, value in variables.items()},
            **workspace.shipped(role.image),
        },
        description=stored.description_of(app),
        warnings=warnings,
    )


def validate(request: Request) -> None:
    """Raises as a submit would, and otherwise fills in the `summary`."""
    plan = ty.validate(request.resources, adaptive=request.adaptive, options=request.options)
    asked, ships = layout_of(request.resources).request, "nothing"
    if (env := checked_runtime_env(request.runtime_env)).working_dir:
        files = working_dir(env, storage_folder(None), _SHIPPING_ADVICE).files.values()
        size = format_bytes(sum(path.stat().st_size for path in files))
        ships = f"{env.working_dir} ({counted(len(files), 'file')}, {size})"
    request.summary = [
        ["replicas", f"{asked.gang} to {asked.gang + asked.spare}" if asked.spare else str(asked.gang)],
        ["each needs", describe(dict(asked.bundles[0]))],
        ["labels", ", ".join(map("=".join, asked.selector)) or "any"],
        ["starts", f"now, on {', '.join(dict.fromkeys(plan.nodes))}" if plan.nodes else "when there is room"],
        ["adaptive", str(request.adaptive).lower()],
        ["options", ", ".join(f"{name}={value}" for name, value in plan.options.items())],
        ["retries", str(request.max_failures)],
        ["command", shlex.join(request.command)],
        ["ships", ships],
    ]


def _sole_role(app: AppDef) -> Role:
    if len(app.roles) != 1:
        names = ", ".join(role.name for role in app.roles)
        raise ty.InvalidRequestError(
            f"trialyard runs apps of one role, but {app.name} has {len(app.roles)} roles: {names}. Run each "
            "as an app of its own."
        )
    return app.roles[0]


def _refuse_unsupported(role: Role) -> None:
    if role.mounts:
        raise ty.InvalidRequestError(
            f"Role {role.name} has mounts, but trialyard runs no containers. Replicas see their node's own "
            "paths, so use those."
        )
    restarts_some = role.retry_policy == RetryPolicy.REPLICA and role.max_retries and role.num_replicas > 1
    if restarts_some or role.retry_policy.name not in ("APPLICATION", "ROLE", "REPLICA"):
        raise ty.InvalidRequestError(
            f"Role {role.name} has retry_policy {role.retry_policy.name}, but trialyard restarts all "
            "replicas together. Use RetryPolicy.APPLICATION."
        )
    for argument in (role.entrypoint, *role.args):
        if not isinstance(argument, str) or "\0" in argument:
            raise ty.InvalidRequestError(f"Role {role.name}'s args must be text, but have {argument!r:.200}.")


def _replicas(least: int, most: int, resource: Resource) -> ty.Replicas:
    """TorchX writes -1 for an amount that it leaves to the scheduler."""
    for name, value in resource.capabilities.items():
        if not isinstance(value, str):
            raise ty.InvalidRequestError(
                f"The resource's capabilities are matched with the nodes' labels, so each must be text, but "
                f"{name} is {value!r:.200}."
            )
    return ty.Replicas(
        most if least == most else (least, most),
        cpu=1 if resource.cpu == -1 else resource.cpu,
        gpu=0 if resource.gpu == -1 else resource.gpu,
        memory=0 if resource.memMB == -1 else resource.memMB * 2**20,
        custom_resources=resource.devices,
        label_selector=resource.capabilities,
    )


def _port_warnings(role: Role) -> list[str]:
    return [
        f"port_map's {name} ({port}) is not reserved: replicas share their node's ports with other jobs. "
        f"On replica 0, ${RANK0_PORT} is a port of the app's own."
        for name, port in role.port_map.items()
    ]
