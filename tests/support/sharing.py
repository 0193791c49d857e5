"""Sweeps, each with a driver process of its own, whose trials end when a test lets them."""

import json
from pathlib import Path

import trialyard as ty
from support.cluster import job, wait_until

_DRIVER = """
    import json, pathlib, tempfile, time
    import trialyard as ty

    HERE = pathlib.Path({folder!r})
    Resources, Learners = ty.Resources, ty.Learners

    class Learner:
        def rank(self):
            return ty.get_context().rank

    def train(config):
        number = config["number"]
        saved = ty.get_checkpoint()
        step, value = json.loads((saved / "state").read_text()) if saved else (0, number)
        learners = ty.start_learners(Learner) if {learners} else []
        with open(HERE / "attempts", "a") as log:
            print(json.dumps([number, step, len(learners), ty.get_context().node_name]), file=log)
        while not ((HERE / "all-end").exists() or (HERE / f"{{number}}-ends").exists()):
            if step and {deaf}:
                time.sleep(0.05)
                continue
            step, value = step + 1, (value * 31 + 7) % 1_000_003
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "state").write_text(json.dumps([step, value]))
                ty.report({{"step": step, "value": value}}, checkpoint=folder)
            time.sleep(0.2)

    ty.run(
        train,
        param_space={{"number": ty.grid_search(list(range({trials})))}},
        resources={resources},
        adaptive={adaptive},
        options={options!r},
        name={name!r},
        storage_path=HERE,
    )
"""


class GatedSweep:
    """Each step of a trial depends on all before it, and is saved. A `deaf` trial saves only its first."""

    def __init__(self, cluster, drivers, name, resources, trials=1, adaptive=False, deaf=False, **options):
        self.cluster, self.name, self.folder = cluster, name, Path.cwd() / name
        self.folder.mkdir()
        (self.folder / "attempts").touch()
        settings = {"resources": resources, "trials": trials, "adaptive": adaptive, "options": options}
        source = _DRIVER.format(
            folder=str(self.folder), name=name, deaf=deaf, learners="Learners" in resources, **settings
        )
        self._earlier = (job(cluster, name) or {}).get("id")
        self.driver = drivers.start(cluster.env, source)

    @property
    def job(self):
        found = job(self.cluster, self.name)
        return found if found and found["id"] != self._earlier else {}

    @property
    def attempts(self):
        """For each that started: the trial, the step that it started from, its learners and its node."""
        text = (self.folder / "attempts").read_text()
        return [tuple(json.loads(line)) for line in text.split("\n")[:-1]]

    @property
    def trials(self):
        return ty.load(self.folder / self.name).trials

    def until(self, condition, what):
        def met():
            assert self.driver.poll() is None, self.driver.output
            return condition()

        return wait_until(met, f"{self.name} {what}")

    def until_started(self, attempts):
        self.until(lambda: len(self.attempts) >= attempts, f"to start {attempts} attempts")
        return self

    def until_saved(self, trials):
        self.until_started(trials)
        self.until(lambda: sum(bool(each.checkpoint) for each in self.trials) >= trials, "to save its trials")
        return self

    def until_waiting(self, words):
        self.until(lambda: words in (self.job.get("waiting_reason") or ""), f"to wait with {words!r}")
        return self

    def end(self, *numbers):
        for number in numbers:
            (self.folder / f"{number}-ends").touch()

    def finish(self):
        (self.folder / "all-end").touch()
        self.driver.finish()
        return self.trials


def is_undisturbed(trial):
    """Whether its history is what one run without a break gives."""
    value, expected = trial.config["number"], []
    for step in range(1, len(trial.history) + 1):
        value = (value * 31 + 7) % 1_000_003
        expected.append((step, value))
    history = [(report["step"], report["value"]) for report in trial.history]
    return trial.status == "completed" and not trial.failures and history == expected
