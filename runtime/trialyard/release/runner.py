"""Runs one test: cluster, wait, prepare, script, and again as often as `num_retries` allows."""

import json
import math
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from trialyard.model.errors import InfeasibleError, TrialyardError
from trialyard.release.results import Attempt, Result, Stage
from trialyard.release.schema import WaitForNodes
from trialyard.release.shell import Shell
from trialyard.release.suite import Form
from trialyard.text import counted

MAX_OUTPUT_BYTES = 10 * 2**20
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Cluster:
    description: str
    env: Mapping[str, str]
    alive_nodes: Callable[[], int]


# Takes the test and the variables that its nodes should have. Raises InfeasibleError to refuse the test,
# and any other TrialyardError for a cluster that did not come up.
OpenCluster = Callable[[Form, Mapping[str, str]], AbstractContextManager[Cluster]]


def run_test(form: Form, open_cluster: OpenCluster, folder: Path, *, smoke_test: bool) -> Result:
    """Leaves the log, the script's figures and its artifact in `folder`. Ctrl-C gives `interrupted`."""
    folder.mkdir(parents=True, exist_ok=True)
    log_path, output_path = folder / "test.log", folder / "output.json"
    log_path.unlink(missing_ok=True)
    definition, started = form.definition, time.monotonic()
    attempts: list[Attempt] = []
    # Appending, because the commands write to the same file.
    with log_path.open("a", encoding="utf-8", errors="replace", buffering=1) as log:
        for number in range(1, definition.run.num_retries + 2):
            output_path.unlink(missing_ok=True)
            _note(log, f"attempt {number} of {definition.run.num_retries + 1}")
            attempt = _AttemptRunner(form, output_path, log, smoke_test).run(open_cluster)
            _note(log, f"{attempt.status}: {attempt.message}".removesuffix(": "))
            attempts.append(attempt)
            if attempt.status in ("passed", "refused", "interrupted"):
                break
    last = attempts[-1]
    output, output_problem = _read_output(output_path)
    artifact, artifact_problem = _keep_artifact(form, folder) if last.stage == "script" else (None, "")
    return Result(
        definition.name,
        definition.group,
        definition.stable,
        last.status,
        last.stage,
        message=" ".join(filter(None, [last.message, output_problem, artifact_problem])),
        exit_code=last.exit_code,
        seconds=round(time.monotonic() - started, 3),
        attempts=tuple(attempts),
        output=output,
        log=log_path,
        artifact=artifact,
    )


class _AttemptRunner:
    def __init__(self, form: Form, output_path: Path, log: TextIO, smoke_test: bool) -> None:
        self._form = form
        self._run = form.definition.run
        self._output_path = output_path
        self._log = log
        self._smoke_test = smoke_test
        self._stage: Stage = "cluster"

    def run(self, open_cluster: OpenCluster) -> Attempt:
        if not self._form.working_dir.is_dir():
            return Attempt(
                "refused", "cluster", f"the working folder {self._form.working_dir} does not exist."
            )
        variables = self._variables()
        try:
            with open_cluster(self._form, variables) as cluster:
                _note(self._log, f"cluster: {cluster.description}")
                if self._run.wait_for_nodes:
                    _wait_for_nodes(cluster, self._run.wait_for_nodes)
                env = {**os.environ, **variables, **cluster.env, "TEST_OUTPUT_JSON": str(self._output_path)}
                with Shell(self._form.working_dir, env, self._log) as shell:
                    return self._commands(shell)
        except InfeasibleError as error:
            return Attempt("refused", self._stage, str(error))
        except TrialyardError as error:
            return Attempt("cluster-failed", self._stage, f"the cluster did not come up: {error}")
        except KeyboardInterrupt:
            return Attempt("interrupted", self._stage, "the run was interrupted.")

    def _variables(self) -> dict[str, str]:
        # `python` in a script then means the one that has trialyard, whether or not its venv is active.
        search_path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        variables = {"PATH": search_path, "PYTHONUNBUFFERED": "1"}
        byod = self._form.definition.cluster.byod
        for entry in byod.runtime_env if byod and byod.runtime_env else []:
            name, has_value, value = entry.partition("=")
            if has_value:
                variables[name] = _expanded(value, {**os.environ, **variables})
            elif name not in os.environ:
                _note(self._log, f"runtime_env takes {name} from the caller, where it is not set")
        if self._smoke_test:
            variables["IS_SMOKE_TEST"] = "1"
        return variables

    def _commands(self, shell: Shell) -> Attempt:
        run = self._run
        if run.prepare:
            prepared = self._command(
                shell, "prepare", run.prepare.strip(), run.prepare_timeout or run.timeout
            )
            if prepared.status != "passed":
                return prepared
        script = f"{run.script} --smoke-test" if self._smoke_test else run.script
        attempt = self._command(shell, "script", script, run.timeout)
        if attempt.status == "timeout" and run.long_running:
            return Attempt(
                "passed", "script", f"it ran for the full {run.timeout:g} s, as long_running asks."
            )
        return attempt

    def _command(self, shell: Shell, stage: Stage, command_line: str, timeout: float) -> Attempt:
        self._stage = stage
        _note(self._log, f"{stage}: {command_line}")
        subject = "the script" if stage == "script" else "prepare"
        try:
            code = shell.run(command_line, timeout)
        except OSError as error:
            return Attempt("failed", stage, f"{subject} could not start: {error}.")
        if code is None:
            return Attempt("timeout", stage, f"{subject} was still running after {timeout:g} s.")
        if code == 0:
            return Attempt("passed", stage, "", code)
        ending = (
            f"exited with status {code}" if code > 0 else f"got signal {-code} ({signal.strsignal(-code)})"
        )
        return Attempt("failed", stage, f"{subject} {ending}.", code)


def _wait_for_nodes(cluster: Cluster, wait: WaitForNodes) -> None:
    deadline = time.monotonic() + wait.timeout
    while (alive := cluster.alive_nodes()) < wait.num_nodes:
        if time.monotonic() >= deadline:
            raise TrialyardError(
                f"it had {alive} of {counted(wait.num_nodes, 'node')} after {wait.timeout:g} s."
            )
        time.sleep(_POLL_SECONDS)


def _expanded(value: str, known: Mapping[str, str]) -> str:
    """`$NAME` and `${NAME}` as in a shell, where an unset name is empty."""
    return re.sub(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}", lambda use: known.get(use[1] or use[2], ""), value)


def _read_output(path: Path) -> tuple[Any, str]:
    """The script's figures, with null for NaN and infinity, which JSON lacks; or why there are none."""
    if not path.is_file():
        return None, ""
    if path.stat().st_size > MAX_OUTPUT_BYTES:
        return (
            None,
            f"TEST_OUTPUT_JSON is over the limit of {MAX_OUTPUT_BYTES // 2**20} MiB, so it is left out.",
        )
    try:
        return json.loads(path.read_bytes(), parse_float=_finite, parse_constant=_finite), ""
    except (ValueError, RecursionError) as error:
        return None, f"TEST_OUTPUT_JSON is not valid JSON ({error})."


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _keep_artifact(form: Form, folder: Path) -> tuple[Path | None, str]:
    if form.definition.run.artifact_path is None:
        return None, ""
    source = form.working_dir / form.definition.run.artifact_path
    kept = folder / "artifact" / source.name
    shutil.rmtree(kept.parent, ignore_errors=True)
    kept.parent.mkdir()
    try:
        shutil.copyfile(source, kept)
    except OSError as error:
        return None, f"The artifact {source} was not kept: {error.strerror or error}."
    return kept, ""


def _note(log: TextIO, text: str) -> None:
    log.write(f"[trialyard {time.strftime('%H:%M:%S')}] {text}\n")
