"""The keys of a test, once it is expanded, and of the sections that expand it."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from trialyard.userfiles.mistakes import not_a_boolean


def _usable_text(text: str) -> str:
    if not text.strip():
        raise ValueError("expected text, but it is empty.")
    if "\0" in text:
        raise ValueError("it holds a NUL character. Remove it.")
    return text.strip()


def _variable(entry: str) -> str:
    if not re.match(r"[^\s=]+(=|$)", entry):
        raise ValueError(f"{entry!r} is neither NAME=value nor NAME. Put no space before the '='.")
    return entry


Count = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(not_a_boolean)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(not_a_boolean)]
Text = Annotated[str, AfterValidator(_usable_text)]


class WaitForNodes(BaseModel, extra="forbid"):
    num_nodes: Count
    timeout: Seconds = 3000


class Run(BaseModel, extra="forbid"):
    script: Text
    timeout: Seconds = 7200
    prepare: str | None = Field(None, pattern=r"^[^\x00]*$")
    prepare_timeout: Seconds | None = None
    long_running: bool = False
    num_retries: Count = 0
    artifact_path: Text | None = None
    wait_for_nodes: WaitForNodes | None = None

    type: Any = None  # Accepted and ignored, like each `Any` below: it means something only to a cloud.


class Byod(BaseModel, extra="ignore"):
    runtime_env: list[Annotated[Text, AfterValidator(_variable)]] | None = None


class Cluster(BaseModel, extra="forbid"):
    cluster_compute: Text
    byod: Byod | None = None

    anyscale_sdk_2026: Any = None
    app_config: Any = None
    autosuspend_mins: Any = None
    cloud_id: Any = None
    cloud_name: Any = None
    cluster_env: Any = None
    project_id: Any = None
    ray_version: Any = None


class Definition(BaseModel, extra="forbid"):
    name: Text
    group: str | None = None
    team: str | None = None
    frequency: str | None = None
    working_dir: Text = "."
    stable: bool = True
    cluster: Cluster
    run: Run

    # Expansion has used these already. They are here so that a slip for one of them gets its suggestion.
    smoke_test: dict[Any, Any] | None = None
    variations: None = None
    matrix: None = None

    alert: Any = None
    env: Any = None
    python: Any = None
    repeated_run: Any = None


def _scalar(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise ValueError("expected one word or number. Quote text that holds brackets or ': '.")
    return value


Scalar = Annotated[Any, AfterValidator(_scalar)]


class Variation(BaseModel, extra="ignore"):
    suffix: Scalar = Field(alias="__suffix__")


class Variations(BaseModel, extra="ignore"):
    variations: list[Variation] = Field(min_length=1)


class Adjustment(BaseModel, extra="forbid"):
    values: dict[str, Scalar] = Field(alias="with")


class Matrix(BaseModel, extra="forbid"):
    setup: dict[str, list[Scalar]] = {}
    adjustments: list[Adjustment] = []


class WithMatrix(BaseModel, extra="ignore"):
    matrix: Matrix
