"""The share of GPUs that the default policy and best fit allocate in the fill test, and how fast they place.

Exits with status 1 if the default policy packs any list worse than best fit.
"""

import sys
from statistics import mean, median, stdev

from gpu_trace import read_arguments, write_figures

from trialyard.scheduler.policy import POLICIES
from trialyard.simulator.fill import fill


def measure(nodes, pods, policy, seeds):
    fills = [fill(nodes, pods, POLICIES[policy](), seed) for seed in range(seeds)]
    percents = [each.gpu_allocation_percent for each in fills]
    return {
        "gpu_allocation_percent": round(mean(percents), 2),
        "deviation": round(stdev(percents), 2),
        "placements_per_second": round(median(each.placements_per_second for each in fills)),
        "placements_per_cpu_second": round(median(each.placed / each.cpu_seconds for each in fills)),
    }


def main():
    smoke, nodes, lists = read_arguments(__doc__)
    figures = {name: {} for name in lists}
    for name, pods in lists.items():
        for policy in ("best-fit", "default"):
            found = figures[name][policy] = measure(nodes, pods, policy, seeds=2 if smoke else 10)
            print(
                f"{name}, {policy}: {found['gpu_allocation_percent']:.2f}% ± {found['deviation']:.2f}; "
                f"{found['placements_per_second']:,} placements a second, "
                f"{found['placements_per_cpu_second']:,} a CPU second",
                flush=True,
            )
    write_figures(figures)
    for name, found in figures.items():
        if found["default"]["gpu_allocation_percent"] < found["best-fit"]["gpu_allocation_percent"]:
            sys.exit(f"The default policy packs {name} worse than best fit.")


if __name__ == "__main__":
    main()
