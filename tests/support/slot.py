"""A slot's real supervisor, fork server and trial processes, with the test as their driver and no Ray."""

import json
import time

import cloudpickle

import trialyard as ty
from trialyard.model import messages as m
from trialyard.model.param_space import ParamSpace
from trialyard.model.script import Folders
from trialyard.storage.receiver import Receiver
from trialyard.storage.trial_files import TrialFiles, files_folder
from trialyard.trial.scratch import ScratchFolder
from trialyard.worker.launching import Forker
from trialyard.worker.supervisor import Supervisor


class Slot:
    """`folder` is both where its trials start and its experiment."""

    def __init__(self, folder, trainable, space=None, rank=0, folders=None, **rules):
        bundles, path = [{"CPU": 1}] * (rank + 1), [str(folder)]
        setup = m.Setup(
            1, rank, rank + 1, bundles, 0, 0, m.Rules(**rules), "", path, *path, folders=folders or Folders()
        )
        code = trainable if isinstance(trainable, bytes) else cloudpickle.dumps(trainable)
        self.scratch = ScratchFolder.create(
            setup, code, cloudpickle.dumps(ParamSpace(space or {"n": ty.randint(0, 9)}))
        )
        self.forker = Forker("trialyard.engine.fork_server_main", self.scratch, setup)
        self.supervisor, self._receiver = Supervisor(self.scratch, self.forker), Receiver(TrialFiles(folder))
        self._folder, self.seen = folder, []
        self.supervisor.start()

    def run(self, n=0, before=(), after=(), checkpoint=None, attempt=1, answer=lambda report: []):
        """Returns the trial's end and its reports. `answer` gives the commands that follow each report."""
        self.supervisor.obey([*before, m.Task(n, attempt, json.dumps({"n": n}), 0, checkpoint, {}), *after])
        self.seen, deadline = [], time.monotonic() + 120
        while not (self.seen and isinstance(self.seen[-1], m.Ended)):
            assert time.monotonic() < deadline, self.seen
            self.seen += (new := self._receiver.receive(self.supervisor.outbox.take()))
            self.supervisor.obey([c for each in new if isinstance(each, m.Reported) for c in answer(each)])
        return self.seen[-1], self.of_kind(m.Reported)

    def of_kind(self, kind):
        """Among the messages of the last trial."""
        return [each for each in self.seen if isinstance(each, kind)]

    def files(self, n=0):
        return files_folder(self._folder, n)

    def close(self):
        self.forker.kill(self.forker.server_pid)
