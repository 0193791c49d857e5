"""`trialyard simulate`: how well a policy packs a trace, or how soon a workload's jobs finish."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trialyard.cli import flags
from trialyard.cli.shared import echo_json, warn

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_TO_PACK, _TO_REPLAY = ("nodes", "pods"), ("workload", "traces")
_FOR_A_REPLAY = ("batch", "ticks", "noise")


@click.command()
@click.option(
    "--nodes",
    metavar="CSV",
    type=flags.EXISTING_FILE,
    help="The nodes to fill, with the columns sn, cpu_milli, memory_mib, gpu, model.",
)
@click.option(
    "--pods",
    metavar="CSV",
    type=flags.EXISTING_FILE,
    help="The pods to place, with the columns cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec.",
)
@click.option(
    "--workload",
    metavar="CSV",
    type=flags.EXISTING_FILE,
    help="The jobs to replay, with the columns name, time, application, num_replicas, batch_size.",
)
@click.option(
    "--traces", metavar="DIR", type=_FOLDER, help="The measured speeds, a folder for each application."
)
@click.option(
    "--policy",
    type=click.Choice(["default", "best-fit", "tiresias"]),
    default="default",
    help="The manager's own (the default), or for comparison best-fit with pods, tiresias with a workload.",
)
@click.option(
    "--batch",
    type=click.Choice(["fixed", "best"]),
    default="fixed",
    help="Jobs keep their listed batch size (the default), or choose the best for the GPUs that they get.",
)
@click.option(
    "--ticks",
    type=click.Choice(["rounds", "events"]),
    default="rounds",
    help="Allocations change every 60 s (the default), or whenever the scheduler decides.",
)
@click.option(
    "--noise",
    metavar="PERCENT",
    type=click.IntRange(0, 100),
    default=0,
    help="The standard deviation of an error in each rate that the scheduler is told.",
)
@click.option(
    "--seed",
    type=int,
    metavar="N",
    default=0,
    show_default=True,
    help="Decides the order of nodes and pods, or the noise.",
)
@flags.json_option
def simulate(as_json: bool, **given: Any) -> None:
    """Run the scheduler on a trace, without starting anything.

    With --nodes and --pods it measures packing. Pods are offered one at a time, in random order, until they
    have asked for 130% of the GPUs. One that fits nowhere is dropped. The score is the share of GPUs
    allocated at the end.

    With --workload and --traces it replays elastic training jobs on 16 nodes of 4 GPUs, and measures the time
    from each job's submission to its end.

    \b
    Examples:
      trialyard simulate --nodes nodes.csv --pods pods.csv --policy best-fit
      trialyard simulate --workload workload-6.csv --traces traces --batch best
    """
    source = click.get_current_context().get_parameter_source
    files = tuple(name for name in (*_TO_PACK, *_TO_REPLAY) if given[name])
    if files == _TO_REPLAY and given["policy"] == "best-fit":
        raise click.UsageError("--policy best-fit needs --nodes and --pods, and not --workload and --traces.")
    if files == _TO_REPLAY and given["policy"] == "tiresias" and given["noise"]:
        raise click.UsageError("--noise has no effect on --policy tiresias, which reads no rates.")
    if files == _TO_REPLAY:
        figures, text = _replay(**{name: value for name, value in given.items() if name not in _TO_PACK})
    elif files != _TO_PACK:
        raise click.UsageError("Give either --nodes and --pods, or --workload and --traces.")
    elif given["policy"] == "tiresias" or any(
        source(name) != ParameterSource.DEFAULT for name in _FOR_A_REPLAY
    ):
        raise click.UsageError(
            "--policy tiresias, --batch, --ticks and --noise need --workload and --traces."
        )
    else:
        figures, text = _pack(given["nodes"], given["pods"], given["policy"], given["seed"])
    if as_json:
        return echo_json(figures)
    click.echo(text)


def _pack(nodes: Path, pods: Path, policy: str, seed: int) -> tuple[dict[str, object], str]:
    from trialyard.scheduler.policy import POLICIES
    from trialyard.simulator.fill import fill
    from trialyard.simulator.trace import read_nodes, read_pods, unknown_models

    specs, requests = read_nodes(nodes), read_pods(pods)
    if unknown := unknown_models(specs, requests):
        warn(f"gpu_spec names models that no node has: {', '.join(unknown[:10])}.")
    result = fill(specs, requests, POLICIES[policy](), seed)
    figures = {
        "policy": policy,
        "seed": seed,
        "gpu_allocation_percent": round(result.gpu_allocation_percent, 4),
        "gpus": result.gpus,
        "gpus_allocated": result.gpus_allocated,
        "pods_offered": result.offered,
        "pods_placed": result.placed,
        "placements_per_second": round(result.placements_per_second, 1),
    }
    return figures, (
        f"GPUs allocated: {result.gpu_allocation_percent:.2f}% "
        f"({result.gpus_allocated:,.2f} of {result.gpus:,.0f})\n"
        f"Pods placed:    {result.placed:,} of {result.offered:,}\n"
        f"Speed:          {result.placements_per_second:,.0f} placements a second"
    )


def _replay(
    workload: Path, traces: Path, policy: str, batch: str, ticks: str, noise: int, seed: int
) -> tuple[dict[str, object], str]:
    from trialyard.simulator.replay import replay
    from trialyard.simulator.workload import read_workload

    jobs = read_workload(workload, traces)
    result = replay(
        jobs, policy, chooses_batch=batch == "best", in_rounds=ticks == "rounds", noise=noise / 100, seed=seed
    )
    figures: dict[str, object] = {
        "mean_completion_seconds": round(result.mean_completion_seconds, 2),
        "p99_completion_seconds": round(result.p99_completion_seconds, 2),
        "gpu_hours": round(result.gpu_hours, 2),
    }
    return figures, (
        f"Time to finish: {result.mean_completion_seconds:,.2f} s in the mean, "
        f"{result.p99_completion_seconds:,.0f} s at the 99th percentile\n"
        f"GPU-hours:      {result.gpu_hours:,.1f}\n"
        f"Restarts:       {result.restarts / len(jobs):.1f} a job"
    )
