"""Sweeps of commands from a job file, on the shared cluster."""

import json
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli, job, wait_until
from trialyard.executor.job_files import named, run_job
from trialyard.userfiles.job_file import load_job

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/job"
HEAD = {"zone": "east"}

# It saves only when it is told to give way, and ends once it has been restarted with the gate open.
SAVES_ON_SIGTERM = """
    state=$TRIALYARD_CHECKPOINT_DIR/step
    step=$(cat "$state" 2>/dev/null || echo 0)
    echo "started at $step"
    trap 'asked=1' TERM
    while [ -z "$asked" ]; do
        step=$((step + 1))
        echo "{\\"step\\": $step}" >> "$TRIALYARD_REPORT_FILE"
        [ -f "$state" ] && [ -f "$1" ] && exit 0
        sleep 0.1
    done
    echo "$step" > "$state"
    exit 143
"""


def write_job(files=(), **keys):
    folder = Path("project")
    folder.mkdir(exist_ok=True)
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip())
    (folder / "job.yaml").write_text(json.dumps(keys))
    return folder / "job.yaml"


def run(files=(), **keys):
    return run_job(named(load_job(write_job(files, **keys)))).trials


def trials_of(name):
    return ty.load(Path("trialyard_results", name)).trials


def await_reports(name, count):
    def enough():
        stored = Path("trialyard_results", name, "output.log").exists()
        return stored and sum(bool(trial.history) for trial in trials_of(name)) >= count

    wait_until(enough, "the trials' first reports")


def preempt(cpus=2):
    with ty.reserve(ty.Resources(cpu=cpus, label_selector=HEAD), options={"priority": 10}):
        pass


def steps(trial):
    return [report["step"] for report in trial.history]


def test_each_trial_gets_its_own_copy_of_the_folder_and_its_parameter_as_one_argument(cluster, either_path):
    script = """
        #!/usr/bin/env python
        import os, sys
        import trialyard as ty
        ty.report({"arguments": sys.argv[1:], "files": sorted(os.listdir()), "data": open("data/a").read()})
        open("left-behind", "w").close()
    """
    values = ["a b; $(touch x)", "'"]
    files = {"bin/show": script, "data/a": "é", ".secret": "", "pickle.py": "raise SystemExit"}
    write_job(files)
    Path("project/bin/show").chmod(0o755)
    space = {"x": {"grid_search": values}}
    trials = run(command="bin/show {x}", param_space=space, max_concurrent_trials=1)
    assert [trial.error for trial in trials] == [None, None]
    assert [trial.metrics["arguments"] for trial in trials] == [[value] for value in values]
    for trial in trials:
        assert trial.metrics["files"] == ["bin", "data", "job.yaml", "pickle.py"]
        assert trial.metrics["data"] == "é"


def test_each_way_to_fail_names_its_cause(cluster):
    files = {
        "exits": "#!/bin/sh\necho the reason >&2; exit 3",
        "unasked": "#!/bin/sh\nexit 143",
        "garbles": "#!/bin/sh\necho loss=1 >> $TRIALYARD_REPORT_FILE; sleep 600",
        "windows": "#!/bin/sh\r\n",
    }
    write_job(files | {"plain": "true"})
    for name in files:
        Path("project", name).chmod(0o755)
    causes = {
        "./exits": "The command exited with status 3. Its output ended with:\nthe reason",
        "./unasked": "status 143",
        "./garbles": "Line 1 of $TRIALYARD_REPORT_FILE",
        "./windows": "CRLF",
        "./plain": "make it executable",
        "absent": "nor on the node's PATH",
    }
    space = {"program": {"grid_search": list(causes)}}
    trials = run(command="{program}", param_space=space, adaptive=True, max_concurrent_trials=1)
    assert len(trials) == len(causes)
    for trial in trials:
        assert trial.status == "failed"
        assert causes[trial.config["program"]] in trial.error
        assert "Traceback" not in trial.error


def test_a_stop_condition_ends_the_command_at_that_report_with_its_state(cluster):
    script = """
        echo kept > "$TRIALYARD_CHECKPOINT_DIR/state"
        printf '{"step": %d}\\n' 1 2 3 4 >> "$TRIALYARD_REPORT_FILE"
        sleep 600
    """
    (trial,) = run({"a.sh": script}, command="sh a.sh", stop={"step": 2})
    assert (trial.status, steps(trial)) == ("stopped", [1, 2])
    assert (trial.checkpoint / "state").read_text() == "kept\n"


def test_a_retry_drops_the_reports_that_came_after_the_state_was_last_written(cluster):
    script = """
        report() { echo "{\\"step\\": $1}" >> "$TRIALYARD_REPORT_FILE"; }
        [ -f "$TRIALYARD_CHECKPOINT_DIR/state" ] && report 2 && exit 0
        touch "$TRIALYARD_CHECKPOINT_DIR/state"
        report 1
        until [ -f "$1" ]; do sleep 0.05; done
        report 2
        exit 1
    """
    gate = Path("gate").absolute()
    path = write_job({"a.sh": script}, name="retried", command=f"sh a.sh {gate}", max_failures=1)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, load_job(path))
        await_reports("retried", 1)
        gate.touch()
        (trial,) = running.result().trials
    assert (trial.status, trial.failures, steps(trial)) == ("completed", 1, [1, 2])


def test_the_example_runs_detached_is_preempted_and_ends_as_if_undisturbed(cluster):
    shutil.copytree(EXAMPLE, "descent")
    text = Path("descent/job.yaml").read_text().replace("{cpu: 1}", "{label_selector: {zone: east}}")
    Path("descent/job.yaml").write_text(text.replace("0.01, 0.1, 0.3", "0.01") + "name: descent\n")
    # The gate holds the script at its third step, so that it cannot end before it is preempted.
    script, gate = Path("descent/descend.sh"), Path("gate").absolute()
    hold = f'while [ "$step" = 3 ] && [ ! -f {gate} ] && [ -z "$asked" ]; do sleep 0.1; done'
    script.write_text(script.read_text().replace("sleep 0.1", hold))
    assert "submitted as job-" in cli(cluster.env, "run", "descent/job.yaml", "--detach").stdout
    wait_until(lambda: [len(trial.history) for trial in trials_of("descent")] == [3], "three steps")
    with ty.reserve(ty.Resources(cpu=2, label_selector=HEAD), options={"priority": 10}):
        gate.touch()
    log = cli(cluster.env, "logs", "descent", "--follow").stdout
    assert "(trial-00000) going on from step 3" in log
    assert "descent: 1 completed" in log
    (trial,) = trials_of("descent")
    assert (trial.preemptions, trial.failures, steps(trial)) == (1, 0, list(range(1, 21)))
    assert trial.metrics["loss"] == pytest.approx(9 * 0.98**40, rel=1e-5)


@pytest.mark.slow
def test_a_cancelled_job_resumes_from_its_stored_folder_and_what_it_saved_on_sigterm(cluster):
    gate = Path("gate").absolute()
    keys = {"resources": {"label_selector": HEAD}, "adaptive": True}
    path = write_job({"a.sh": SAVES_ON_SIGTERM}, name="long", command=f"sh a.sh {gate}", **keys)
    cli(cluster.env, "run", path, "--detach", "-cfg", "priority=-1")
    assert job(cluster, "long")["priority"] == -1
    await_reports("long", 1)
    preempt()
    cli(cluster.env, "cancel", "long")
    assert "has ended: cancelled" in cli(cluster.env, "logs", "long", "--follow").stderr
    again = cli(cluster.env, "run", path, "--detach", check=False)
    assert (again.returncode, "`trialyard resume " in again.stderr) == (2, True)
    shutil.rmtree("project")
    gate.touch()
    cli(cluster.env, "resume", "trialyard_results/long")
    (trial,) = trials_of("long")
    assert (trial.status, trial.preemptions) == ("completed", 1)
    assert steps(trial) == list(range(1, len(trial.history) + 1)) != [1]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_python_command_behind_a_shell_gives_way_at_its_next_checkpoint(cluster, replicas):
    script = """
        import os, pathlib, time
        import trialyard as ty

        folder = ty.get_checkpoint()
        step = int((folder / "step").read_text()) if folder else 0
        os.mkdir("out")
        while True:
            step += 1
            pathlib.Path("out/step").write_text(str(step))
            metrics = {"step": step, "asked": ty.should_checkpoint(), "world": os.environ["WORLD_SIZE"]}
            ty.report(metrics, checkpoint="out" if metrics["asked"] else None)
            if folder:
                break
            time.sleep(0.05)
    """
    keys = {"resources": {"label_selector": HEAD}, "replicas": replicas, "adaptive": True}
    path = write_job({"a.py": script}, name="python", command="sh -c 'python a.py; exit $?'", **keys)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, load_job(path))
        await_reports("python", 1)
        preempt()
        (trial,) = running.result().trials
    assert (trial.status, trial.preemptions, trial.failures) == ("completed", 1, 0)
    assert steps(trial) == list(range(1, len(trial.history) + 1))
    assert [report["asked"] for report in trial.history[-3:]] == [False, True, False]
    assert trial.metrics["world"] == str(replicas)


def test_a_command_that_ignores_sigterm_is_killed_and_goes_on_from_its_last_report(cluster):
    script = """
        [ -f "$TRIALYARD_CHECKPOINT_DIR/state" ] && echo '{"step": 2}' >> "$TRIALYARD_REPORT_FILE" && exit 0
        trap '' TERM
        touch "$TRIALYARD_CHECKPOINT_DIR/state"
        echo '{"step": 1}' >> "$TRIALYARD_REPORT_FILE"
        sleep 600
    """
    keys = {"resources": {"label_selector": HEAD}, "adaptive": True, "options": {"grace_period": 0.5}}
    path = write_job({"a.sh": script}, name="deaf", command="sh a.sh", **keys)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, load_job(path))
        await_reports("deaf", 1)
        preempt()
        (trial,) = running.result().trials
    assert (trial.status, trial.preemptions, trial.failures, steps(trial)) == ("completed", 1, 0, [1, 2])


def test_a_dry_run_says_how_large_an_elastic_trial_may_become(cluster):
    path = write_job(name="elastic", command="true", adaptive=True, replicas=[1, 2])
    assert "1 CPU, and may grow to 2 x (1 CPU)" in cli(cluster.env, "run", path, "--dry-run").stdout


def test_options_from_the_command_line_reach_validation_and_a_dry_run_stores_nothing(cluster):
    path = write_job(name="dry", command="echo {x}", param_space={"x": "a b"}, options={"queue": "capped"})
    shown = cli(cluster.env, "run", path, "--dry-run", "-cfg", "priority=5;grace_period=2").stdout
    assert "queue=capped, priority=5, grace_period=2" in shown
    assert "at most 3 at once" in shown
    assert "echo 'a b'" in shown
    for flag in ("--dry-run", "--detach"):
        refused = cli(cluster.env, "run", path, flag, "-cfg", "priority=6", check=False)
        assert (refused.returncode, "Priority 6 is above the maximum" in refused.stderr) == (2, True)
    assert not Path("trialyard_results/dry").exists()
    assert job(cluster, "dry") is None


def test_a_script_that_only_prints_is_swept_untouched_and_detached_with_its_warnings(cluster):
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--subject")
        parser.add_argument("--out")
        given = parser.parse_args()
        for epoch in range(1, 100):
            print(f"epoch {epoch}, loss={len(given.subject) / epoch}, in {given.out}")
    """
    (path := write_job({"train.py": script})).write_text(
        textwrap.dedent(r"""
        name: printed
        command: [python, train.py, {args}, --out, '{trial_id}']
        param_space: {subject: {grid_search: [008, 3.10]}}
        metrics_from_output: {loss: 'loss=(\S+)', out: 'in (\S+)'}
        stop: {training_iteration: 2, accuracy: 1}
        """)
    )
    assert "--subject 008 --out trial-00000" in cli(cluster.env, "run", path, "--dry-run").stdout
    assert f"Warning: {path}:6: stop.accuracy: " in cli(cluster.env, "run", path, "--detach").stderr
    cli(cluster.env, "logs", "printed", "--follow")
    trials = trials_of("printed")
    assert [trial.config["subject"] for trial in trials] == ["008", "3.10"]
    assert [[each["loss"] for each in trial.history] for trial in trials] == [[3, 1.5], [4, 2]]
    assert [trial.metrics["out"] for trial in trials] == [trial.id for trial in trials]


def test_a_failed_trial_gives_exit_status_1(cluster):
    done = cli(cluster.env, "run", write_job(command="false"), check=False)
    assert (done.returncode, "1 of 1 trials failed" in done.stderr) == (1, True)


def test_the_name_on_the_command_line_beats_the_one_in_the_file(cluster):
    cli(cluster.env, "run", write_job(command="true", name="in-the-file"), "--name", "given")
    assert [path.name for path in Path("trialyard_results").iterdir()] == ["given"]
    assert "given (job-" in cli(cluster.env, "wait", "given").stdout


def test_logs_shows_a_python_drivers_job_too(cluster):
    ty.run(lambda config: print("from a function"), name="plain", verbose=0)
    assert "(trial-00000) from a function" in cli(cluster.env, "logs", "plain").stdout
