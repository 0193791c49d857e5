from itertools import groupby
from pathlib import Path

import pytest

import trialyard as ty
from support.cluster import cli, job, wait_until

EXAMPLE = (Path(__file__).parents[2] / "examples" / "elastic.py").read_text().partition("if __name__")[0]
RUN = """
ty.run(train, param_space={{"scales": {scales}, "until": time.time() + 280}}, name={name!r}, storage_path=".",
       resources=ty.Replicas((1, 8), gpu=1), adaptive=True, progress_metric="samples")
"""


@pytest.mark.slow
def test_of_two_trials_on_eight_gpus_the_one_that_scales_ends_up_with_most(drivers):
    with ty.LocalCluster([{"num_cpus": 8, "num_gpus": 8}]) as cluster:
        for name in ("flat", "scales"):
            drivers.start(cluster.env, EXAMPLE + RUN.format(name=name, scales=name == "scales"))

        def why(name):
            return " ".join(cli(cluster.env, "why", name).stdout.split())

        def has_settled():
            held = [(job(cluster, name) or {}).get("held", {}).get("GPU") for name in ("flat", "scales")]
            return held == [1, 7] and "with 7" in why("scales") and "stopped growing" in why("flat")

        wait_until(has_settled, "the sizes to settle", 240)
        assert "trial-00000 has 1 replica." in why("flat") and "Measured samples a second: " in why("flat")
        for name in ("flat", "scales"):
            (trial,) = ty.load(job(cluster, name)["path"]).trials
            sizes = [size for size, _ in groupby(report["gpus"] for report in trial.history)]
            assert sizes[0] == 1 and 1 < len(sizes) <= len(trial.attempts) <= 6, sizes
            cli(cluster.env, "cancel", name)
