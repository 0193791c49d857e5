"""`trialyard tune` for someone who cannot be a driver: the script is submitted, and followed."""

import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from trialyard.client.connection import Connection
from trialyard.client.downloading import download, rename_conflicts
from trialyard.client.finding import find_client
from trialyard.client.following import cancel_gracefully, error_of_job, show_until_over, title_of
from trialyard.client.scripts import submit_script
from trialyard.rpc import manager_pb2 as pb
from trialyard.storage.job_folder import JOB_VARIABLE
from trialyard.text import printable


def run_on_head_if_needed(
    script: Path, arguments: Sequence[str], adaptive: bool, options: Mapping[str, Any]
) -> int | None:
    """Returns None if the script can run here. Otherwise it returns the script's exit status, once the files
    that it wrote in its folder on the head are in its folder here.
    """
    if JOB_VARIABLE in os.environ or not (client := find_client()):
        return None
    # It does not become this process's connection, since the script may yet choose another cluster.
    with closing(Connection(client)) as cluster:
        if cluster.has_node:
            return None
        sent_at, here = time.time(), script.absolute().parent
        job = submit_script(client, script, arguments, options, None, tune=True, adaptive=adaptive)
        print(f"{title_of(job)} runs on the head, and goes on if this machine goes away.", file=sys.stderr)
        try:
            job = show_until_over(client, job)
            status = job.exit_status
        except KeyboardInterrupt:
            job, status = cancel_gracefully(client, job), 128 + signal.SIGINT

        def spare_edits(arrived: Path) -> None:
            for path, name in rename_conflicts(arrived, here, sent_at, job.id):
                note = f"Warning: {path} was changed here meanwhile, and stays. The script's is {name}."
                print(printable(note), file=sys.stderr)

        download(client, pb.DownloadRequest(job=job.id, script_folder=True), here, spare_edits)
    if error := error_of_job(job):
        print(error, file=sys.stderr)
    print(f"To fetch its trials: trialyard pull {job.id} FOLDER", file=sys.stderr)
    return status
