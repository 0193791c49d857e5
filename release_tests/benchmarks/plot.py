"""Draws docs/performance.png from the JSON that against_tune.py wrote. It needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {
    "one": "One empty trial",
    "fresh": "100 empty trials, a fresh process each",
    "reused": "2,000 empty trials, reused processes",
    "pool": "20,000 empty trials, reused processes",
    "reports": "4 trials of 5,000 reports",
    "fits": "200 scikit-learn fits, a fresh process each",
}
SIDES = {
    "trialyard": "trialyard",
    "tune": "Ray Tune",
    "actor_pool": "actor pool",
    "import_ray": "import ray",
    "forkserver_pool": "pool, a fork for each",
    "process_pool": "pool, reused processes",
    "trialyard_with_tunes_function": "trialyard, tune.report",
}


def main(source, target):
    figures = json.loads(Path(source).read_text())
    heights = [len(each["seconds"]) for each in figures.values()]
    figure, axes = plt.subplots(len(figures), figsize=(7, 6.5), height_ratios=heights, layout="constrained")
    for axis, (name, found) in zip(axes, figures.items(), strict=True):
        seconds = found["seconds"]
        colours = ["#2563eb" if side.startswith("trialyard") else "#9ca3af" for side in seconds]
        bars = axis.barh([SIDES[side] for side in seconds], seconds.values(), color=colours)
        axis.bar_label(bars, fmt=" %.3g s")
        axis.set_title(TITLES[name], loc="left", fontsize=10, fontweight="bold")
        axis.set(xticks=[], xlim=(0, max(seconds.values()) * 1.15), frame_on=False)
        axis.tick_params(length=0)
        axis.invert_yaxis()
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
