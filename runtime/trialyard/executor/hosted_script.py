"""The driver of a submitted script: it runs the script once, and tells the manager how that ended.

It loads no Ray. Each sweep that the script begins is a job of its own, which names this one.
"""

import json
import os
import queue
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from trialyard import processes
from trialyard.client.finding import require_client
from trialyard.client.job_stream import JobStream
from trialyard.executor.hosted import Assignment, serve
from trialyard.libraries import search_path
from trialyard.model.errors import TrialyardError
from trialyard.model.job_updates import JobAccepted, JobEnded, JobUpdate
from trialyard.node.lifecycle import attach_env
from trialyard.rpc.files import inner_path
from trialyard.storage import job_folder
from trialyard.tune_main import command_line
from trialyard.worker.trial_files import is_missing

_LOOK_SECONDS = 0.05
_STOP_SECONDS = 10
"""Between SIGTERM and SIGKILL, for a script whose job has been cancelled."""
_SCRIPT_PART = 2

Inbox = queue.SimpleQueue[list[JobUpdate] | TrialyardError]


def run(assignment: Assignment) -> None:
    inbox: Inbox = queue.SimpleQueue()
    client = require_client()
    # With these, a `ray.init()` in the script joins the cluster, and does not start a second Ray on the head.
    os.environ.update(attach_env(client))
    job = JobStream(client, assignment.spec, inbox.put)
    # Once it has accepted this driver the manager starts no other, so the script cannot run twice.
    if _has_ended(received := inbox.get()):
        return
    assert isinstance(received, list) and isinstance(received[0], JobAccepted)
    try:
        script = _start(assignment)
    except OSError as error:
        return job.finish("failed", f"The script could not be started: {error}.")
    try:
        while script.poll() is None:
            with suppress(queue.Empty):
                if _has_ended(inbox.get(timeout=_LOOK_SECONDS)):
                    return
    finally:
        script.terminate()
        with suppress(subprocess.TimeoutExpired):
            script.wait(_STOP_SECONDS)
    status = script.returncode
    if status < 0:
        job.finish("failed", f"The script was killed by {processes.signal_name(-status)}.", 128 - status)
    elif status:
        job.finish("failed", f"The script exited with status {status}.", status)
    else:
        job.finish("finished")


def _has_ended(received: list[JobUpdate] | TrialyardError) -> bool:
    if isinstance(received, TrialyardError):
        raise received
    return any(isinstance(each, JobEnded) for each in received)


def _start(assignment: Assignment) -> subprocess.Popen[bytes]:
    start = json.loads((assignment.folder / job_folder.SCRIPT).read_bytes())
    work = assignment.folder / job_folder.WORK
    for name in start["empty"]:
        (work / inner_path(name)).mkdir(parents=True, exist_ok=True)
    links = {inner_path(name): target for name, target in start["links"].items()}
    for name, target in links.items():
        if is_missing(target) or any(str(each) in links for each in Path(name).parents):
            print(f"The head lacks {target}, so the script has no link {name}.", file=sys.stderr)
        else:
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).symlink_to(target)
    env = os.environ | {job_folder.JOB_VARIABLE: assignment.job_id, "PATH": search_path(), "PWD": str(work)}
    given = start["arguments"]
    # The job's options reach its sweeps as those of any submitted script do.
    line = command_line(start["adaptive"], {}, given) if start.get("tune") else ["--", *given]
    script = subprocess.Popen([sys.executable, *line], cwd=work, env=env)
    if mark := processes.mark_of():
        with suppress(ProcessLookupError):
            processes.set_mark(mark._replace(part=_SCRIPT_PART), script.pid)
    return script


if __name__ == "__main__":
    serve(run)
