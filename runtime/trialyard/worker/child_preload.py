"""What multiprocessing's own fork server imports, in a trial, in place of the script.

In a plain run under Python 3.14 that server imports the script once, and its children start with all that
the script has imported. Without this, each child of a trial, such as each worker of a DataLoader in each
epoch, would spend seconds on importing torch again.
"""

import multiprocessing
import os
from contextlib import suppress

from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.script import SCRATCH_VARIABLE, ScriptLoader

# As multiprocessing does around its import of a script. A module that starts a process as it is imported then
# gets an error, and does not start one fork server after another.
vars(multiprocessing.current_process())["_inheriting"] = True
try:
    # A child may need nothing of the script. If it does, it fails with the name that it lacks.
    with suppress(Exception):
        ScriptLoader(ScratchFolder(os.environ[SCRATCH_VARIABLE])).load()
finally:
    del vars(multiprocessing.current_process())["_inheriting"]
