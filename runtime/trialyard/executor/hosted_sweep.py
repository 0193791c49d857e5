"""The driver of a submitted sweep. The client has stored the experiment, so each start is a resume."""

import faulthandler
import traceback
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from trialyard.client import connection, variables
from trialyard.client.job_stream import JobStream
from trialyard.executor.code import Code
from trialyard.executor.experiment import Experiment
from trialyard.executor.hosted import Assignment, serve
from trialyard.executor.packages import add_packages_to_path
from trialyard.executor.resuming import check_references
from trialyard.model.errors import InvalidRequestError, TrialyardError, exit_status_of
from trialyard.model.job_updates import Steered
from trialyard.model.settings import checked_settings
from trialyard.storage import folder, job_folder
from trialyard.storage.store import Store
from trialyard.trial.scratch import remove_tree


def run(assignment: Assignment) -> None:
    spec, client = assignment.spec, connection.current().client
    with ExitStack() as cleanup:
        try:
            store = cleanup.enter_context(closing(Store(folder.existing_folder(spec.path))))
            experiment = _load(store, assignment)
        except TrialyardError as error:
            return JobStream(client, spec, lambda _: None).finish("failed", str(error), exit_status_of(error))
        # The job's own log is where its user looks for why the driver crashed.
        log = cleanup.enter_context((store.path / folder.OUTPUT).open("a"))
        faulthandler.enable(log)
        cleanup.callback(faulthandler.disable)
        try:
            experiment.execute_for_head(store, spec, Steered(assignment.controls, spec.options))
        except Exception as error:
            if not isinstance(error, TrialyardError):
                with suppress(OSError):
                    print(traceback.format_exc(), file=log, flush=True)
            raise


def _load(store: Store, assignment: Assignment) -> Experiment:
    resumes = sorted((assignment.folder / job_folder.RESUMES).glob("*"))
    code = replace(_latest_code(store, resumes), passes_variables=False)
    check_references(code, store.path)
    variables.adopt(code.env.env_vars)
    try:
        space, plan = code.unpack(store.path)
    except InvalidRequestError:
        # A job's packages are for its trials. The head installs them only if the search needs them too.
        if not code.env.pip:
            raise
        add_packages_to_path(code, assignment.packages)
        space, plan = code.unpack(store.path)
    if resumes:
        samples = store.meta("settings")["num_samples"]
        store.reopen(
            space.trial_count(samples),
            retry_failed=any((each / job_folder.RETRY_FAILED).exists() for each in resumes),
            add_samples=max(0, assignment.controls.num_samples - samples),
        )
        # Before any trial runs. Until then a later driver can do all this again, and it changes nothing.
        with folder.writing(assignment.folder):
            for each in resumes:
                remove_tree(each)
            folder.sync(resumes[0].parent)
    return Experiment(checked_settings(store.meta("settings")), code, space, plan)


def _latest_code(store: Store, resumes: list[Path]) -> Code:
    generation = store.meta("generation")
    code = Code.read(store.path, generation)
    if sent := [path for each in resumes if (path := each / job_folder.NEW_CODE).exists()]:
        # The client could not read the values of the stored variables, so it has sent only its own.
        code = Code.read_from(sent[-1]).with_variables(code.env.env_vars)
        code.write(store, generation + 1)
    return code


if __name__ == "__main__":
    serve(run)
