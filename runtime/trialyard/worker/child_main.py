"""What a child of a trial runs in place of the script, under multiprocessing's `spawn` and `forkserver`."""


def _load_script() -> None:
    import os
    import sys
    from contextlib import suppress

    from trialyard.trial.scratch import ScratchFolder
    from trialyard.worker.script import SCRATCH_VARIABLE, ScriptLoader

    # The child may need nothing of the script. If it does, it fails with the name that it lacks.
    with suppress(Exception):
        scratch = ScratchFolder(os.environ[SCRATCH_VARIABLE])
        ScriptLoader(scratch, sys.modules["__mp_main__"]).load()


if __name__ == "__mp_main__":
    _load_script()
