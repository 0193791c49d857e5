"""`trialyard simulate`: how well a policy packs a trace."""

from pathlib import Path

import click

_CSV = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--nodes", metavar="CSV", type=_CSV, required=True, help="sn, cpu_milli, memory_mib, gpu, model."
)
@click.option(
    "--pods",
    metavar="CSV",
    type=_CSV,
    required=True,
    help="cpu_milli, memory_mib, num_gpu, gpu_milli, gpu_spec.",
)
@click.option(
    "--policy",
    type=click.Choice(["default", "best-fit"]),
    default="default",
    help="The manager's own policy (the default), or best fit to compare it with.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the order of nodes and pods.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def simulate(nodes: Path, pods: Path, policy: str, seed: int, as_json: bool) -> None:
    """Measure GPU packing on a trace, without starting anything.

    Pods are offered to the scheduler one at a time, in random order, until they have asked for 130% of the
    GPUs. One that fits nowhere is dropped. The score is the share of GPUs allocated at the end.

    \b
    Example:
      trialyard simulate --nodes nodes.csv --pods pods.csv --policy best-fit
    """
    import json

    from trialyard.scheduler.policy import POLICIES
    from trialyard.simulator.fill import fill
    from trialyard.simulator.trace import read_nodes, read_pods, unknown_models

    specs, requests = read_nodes(nodes), read_pods(pods)
    if unknown := unknown_models(specs, requests):
        click.echo(f"Warning: gpu_spec names models that no node has: {', '.join(unknown[:10])}.", err=True)
    result = fill(specs, requests, POLICIES[policy](), seed)
    if as_json:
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
        click.echo(json.dumps(figures, indent=2))
    else:
        click.echo(
            f"GPUs allocated: {result.gpu_allocation_percent:.2f}% "
            f"({result.gpus_allocated:,.2f} of {result.gpus:,.0f})\n"
            f"Pods placed:    {result.placed:,} of {result.offered:,}\n"
            f"Speed:          {result.placements_per_second:,.0f} placements a second"
        )
