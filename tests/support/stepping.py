"""A driver whose trials count to 4 with a checkpoint a step, and can be held half way."""

import json
import subprocess

import trialyard as ty
from support.cluster import wait_until

_SCRIPT = """
import json, os, pathlib, signal, tempfile, time
import trialyard as ty

# As in a terminal, also when the tests run under nohup.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

SHARED = pathlib.Path({folder!r})

def note(**fields):
    context = ty.get_context()
    fields.update(trial=context.trial_id, node=context.node_name, pid=os.getpid())
    with open(SHARED / "journal", "a") as file:
        file.write(json.dumps(fields) + "\\n")

def train(config):
    saved = ty.get_checkpoint()
    step = int((saved / "step").read_text()) if saved else 0
    note(event="start", step=step, x=config["x"])
    while step < 4:
        if step == 2 and config["held"]:
            note(event="held")
            while not (SHARED / "go").exists() and not ({obeys} and ty.should_checkpoint()):
                time.sleep(0.02)
        step += 1
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "step").write_text(str(step))
            ty.report(dict(step=step, y=config["x"] * step), checkpoint=folder)

space = dict(x=ty.uniform(0, 1), held=ty.grid_search({held!r}))
results = ty.run(train, param_space=space, metric="y", mode="max", **{arguments!r})
print("run returned")
"""


class Stepping:
    """`held` has a flag for each trial. With `obeys`, a held trial checkpoints when it is asked to."""

    def __init__(self, host, folder, held=(True,), obeys=True, **arguments):
        folder.mkdir(exist_ok=True)
        arguments = {"name": folder.name, "storage_path": str(folder)} | arguments
        self.name, self._folder = arguments["name"], folder
        self.path = type(folder)(arguments["storage_path"], self.name)
        script = folder / "stepping.py"
        script.write_text(
            _SCRIPT.format(folder=str(folder), held=list(held), obeys=obeys, arguments=arguments)
        )
        with (folder / "driver.log").open("w") as log:
            self.driver = host.popen(script, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.kill()
        self.driver.wait()
        print(self.output)

    @property
    def output(self):
        return (self._folder / "driver.log").read_text()

    def notes(self, event):
        journal = self._folder / "journal"
        lines = journal.read_text().splitlines() if journal.exists() else []
        return [note for note in map(json.loads, lines) if note["event"] == event]

    def await_held(self, count=1):
        """Returns the last trial to be held, once there have been `count`."""
        wait_until(lambda: len(self.notes("held")) >= count or self.driver.poll() is not None, "a held trial")
        assert self.driver.poll() is None, self.output
        return self.notes("held")[count - 1]

    def await_stored(self, count=1):
        """Until `count` unfinished trials have their second checkpoint in the store."""
        self.await_held(count)
        wait_until(lambda: sum(len(each.history) == 2 for each in ty.load(self.path)) >= count, "checkpoints")

    def release(self):
        (self._folder / "go").touch()

    def finish(self):
        self.release()
        assert self.driver.wait(200) == 0, self.output


def assert_whole(trials):
    """Each trial, from `Results` or from `results --json`, ended as it would have without a fault."""
    assert trials
    for trial in trials:
        field = trial.get if isinstance(trial, dict) else trial.__getattribute__
        assert (field("status"), field("failures")) == ("completed", 0), field("error")
        x = field("config")["x"]
        assert [(each["step"], each["y"]) for each in field("history")] == [(n, x * n) for n in (1, 2, 3, 4)]
