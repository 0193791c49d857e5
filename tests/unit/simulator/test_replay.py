import json
from itertools import product
from pathlib import Path

import pytest
from click.testing import CliRunner

from trialyard.cli.main import main
from trialyard.simulator.replay import replay
from trialyard.simulator.workload import read_workload

POLLUX = Path(__file__).parents[4] / "shared" / "data" / "pollux"
HEADER = "name,time,application,num_replicas,batch_size\n"
with_pollux = pytest.mark.skipif(not POLLUX.is_dir(), reason=f"The Pollux data is not in {POLLUX}.")


@pytest.fixture
def simulate(tmp_path):
    """With one made-up application, which scales perfectly: a step takes 0.01 s for each sample of a GPU."""
    (folder := tmp_path / "traces" / "toy").mkdir(parents=True)
    rows = [f"{gpus},{batch},{batch / 100},0" for gpus, batch in product((1, 2, 3, 4, 44), (8, 64))]
    (folder / "placements.csv").write_text("\n".join(["placement,local_bsz,step_time,sync_time", *rows]))
    rows = [
        f"{nodes},{gpus},{batch},{batch / 100},0" for nodes, gpus, batch in product((1, 16), (1, 64), (8, 64))
    ]
    (folder / "scalability.csv").write_text(
        "\n".join(["num_nodes,num_replicas,local_bsz,step_time,sync_time", *rows])
    )
    (folder / "validation-64.csv").write_text("progress,grad_sqr,grad_var\n1000,1,1\n2000,1,1\n")

    def run(rows, *flags, header=HEADER):
        (workload := tmp_path / "workload.csv").write_text(header + rows)
        files = "--workload", str(workload), "--traces", str(folder.parent)
        return CliRunner().invoke(main, ["simulate", *files, *flags])

    return run


def mean_of(done):
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["mean_completion_seconds"]


def test_a_job_waits_for_its_round_stalls_and_then_trains(simulate):
    done = simulate("a,10,toy,2,64", "--policy", "tiresias", "--json")
    seconds = 30 + 2000 * 0.32
    assert json.loads(done.stdout) == {
        "mean_completion_seconds": 50 + seconds,
        "p99_completion_seconds": 50 + seconds,
        "gpu_hours": round(2 * seconds / 3600, 2),
    }


def test_the_scheduler_grows_a_job_whatever_its_listed_gpus_and_sooner_without_rounds(simulate):
    in_rounds = {mean_of(simulate(f"a,10,toy,{gpus},64", "--json")) for gpus in (1, 8)}
    # A round on one GPU and one on four, half of each a stall, and the rest on eight.
    assert in_rounds == {round(50 + 60 + 60 + 30 + (2000 - 30 / 0.64 - 30 / 0.16) * 0.08)}
    assert mean_of(simulate("a,10,toy,1,64", "--ticks", "events", "--json")) < min(in_rounds)


def test_more_jobs_than_gpus_all_finish_and_a_seed_repeats_its_noise(simulate):
    rows = "".join(f"job-{number},{number % 7 * 100},toy,1,64\n" for number in range(70))
    first, again, other = (
        mean_of(simulate(rows, "--noise", "30", "--seed", seed, "--json")) for seed in "001"
    )
    assert first == again != other


def test_a_workload_may_be_in_any_order_and_as_a_spreadsheet_saves_it(simulate):
    clean = mean_of(simulate("a,0,toy,4,64\nb,500,toy,4,64", "--json"))
    header = "\ufeffName;Time;Application;Num replicas;Batch size\r\n"
    assert mean_of(simulate("b;500.0;toy;4;64\r\n\r\na;0;toy;4.0;64\r\n", "--json", header=header)) == clean


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("a,0,tyo,1,64", "line 2: there are no traces of the application 'tyo'"),
        ("a,0,../traces/toy,1,64", "no traces of the application"),
        ("a,0,toy,1,64\na,0,toy,1,64", "line 3: the job 'a' is listed twice"),
        ("a,-5,toy,1,64", "time is '-5'"),
        ('a,"1,5",toy,1,64', "with a point for its decimals"),
        ("a,1700000000,toy,1,64", "counts seconds from the start"),
        ("a,0,toy,65,64", "from 1 to 64 GPUs"),
        ("a,0,toy,1,128", "measured only from 64 to 64"),
        ("a,0,toy,16,64", "cannot tell the speed of a"),
        ("".join(f"{number},0,toy,1,64\n" for number in range(2001)), "jobs in a workload"),
    ],
    ids=range(10),
)
def test_a_bad_workload_is_refused_with_the_cause(simulate, rows, words):
    done = simulate(rows, "--policy", "tiresias")
    assert done.exit_code == 2 and words in done.stderr


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--workload", __file__],
        ["--workload", __file__, "--traces", ".", "--pods", __file__],
        ["--workload", __file__, "--traces", ".", "--policy", "best-fit"],
        ["--nodes", __file__, "--pods", __file__, "--batch", "best"],
        ["--nodes", __file__, "--pods", __file__, "--policy", "tiresias"],
    ],
)
def test_the_flags_of_the_two_simulations_do_not_mix(flags):
    done = CliRunner().invoke(main, ["simulate", *flags])
    assert done.exit_code == 2 and "--workload and --traces" in done.stderr


def test_noise_is_refused_for_the_policy_that_reads_no_rates(simulate):
    done = simulate("a,10,toy,2,64", "--policy", "tiresias", "--noise", "5")
    assert done.exit_code == 2 and "--noise has no effect" in done.stderr


def published(number):
    return read_workload(POLLUX / "workloads" / f"workload-{number}.csv", POLLUX / "traces")


@with_pollux
@pytest.mark.parametrize(("number", "seconds"), [(2, 5144.96), (6, 3469.69)])
def test_tiresias_takes_as_long_as_in_the_paper(number, seconds):
    assert replay(published(number), "tiresias").mean_completion_seconds == pytest.approx(seconds, abs=0.01)


@with_pollux
@pytest.mark.slow
@pytest.mark.parametrize(("chooses_batch", "seconds"), [(False, 3350), (True, 2553)])
def test_the_mean_time_on_the_papers_workloads_is_below_its_target(chooses_batch, seconds):
    results = [replay(published(number), chooses_batch=chooses_batch) for number in (1, 2, 3, 4, 6)]
    assert sum(each.mean_completion_seconds for each in results) / 5 < seconds
