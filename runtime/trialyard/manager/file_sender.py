"""The process that reads the files of one download, so that the manager only passes its bytes on.

It takes a `DownloadRequest` on standard input, and writes `Files` messages, each after its length.
"""

import json
import os
import signal
import struct
import sys
from pathlib import Path

from trialyard.model.errors import TrialyardError
from trialyard.rpc import manager_pb2 as pb
from trialyard.rpc.files import batches_of, inner_path
from trialyard.storage import job_folder
from trialyard.storage.snapshot import experiment_pieces, pieces_changed_since

LENGTH = struct.Struct("<I")
_NICENESS = 10


def main() -> None:
    os.nice(_NICENESS)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    top, request = Path(sys.argv[1]), pb.DownloadRequest.FromString(sys.stdin.buffer.read())
    try:
        if request.script_folder:
            start = top.with_name(job_folder.SCRIPT)
            pieces = pieces_changed_since(
                top, start.stat().st_ctime_ns, json.loads(start.read_bytes())["links"]
            )
        else:
            pieces = experiment_pieces(top, list(map(inner_path, request.paths)), set(request.have))
        for batch in batches_of(pieces):
            data = pb.Files(pieces=batch).SerializeToString()
            sys.stdout.buffer.write(LENGTH.pack(len(data)) + data)
    except TrialyardError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"The head cannot read the job's files: {error}.")


if __name__ == "__main__":
    main()
