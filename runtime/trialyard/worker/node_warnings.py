"""What a node lacks, or has otherwise than the driver, that could change a trial's result."""

import os
from collections.abc import Iterator

from trialyard.libraries import version_differences
from trialyard.model.messages import Setup, Warned
from trialyard.worker.overlay import Overlay
from trialyard.worker.package import Package
from trialyard.worker.trial_files import is_missing

_NAMED = 5


def node_warnings(setup: Setup, package: Package | None) -> Iterator[Warned]:
    """Each has a key without the node's name, so that many nodes which are alike give one warning."""
    for problem in _problems(setup, package):
        yield Warned(f"Node {os.environ['TRIALYARD_NODE_NAME']} {problem}", key=problem)


def _problems(setup: Setup, package: Package | None) -> Iterator[str]:
    overlay = Overlay.of_lease(setup.lease)
    chosen = overlay.chosen if overlay else []
    drivers = {name: version for name, version in setup.script.versions.items() if name not in chosen}
    if ours := version_differences(drivers, setup.script.mentioned):
        both = ", ".join(
            f"{name} {version} where the driver has {drivers[name]}" for name, version in ours.items()
        )
        pins = [f"{name}=={drivers[name]}" for name in ours]
        yield (
            f"has {both}. Its trials use its own. To match the driver, pass runtime_env={{'pip': {pins}}}, "
            f"or run there: pip install {' '.join(pins)}"
        )
    if overlay and overlay.conflicts:
        # Each begins with a distribution's name. Those that the job's code names come first.
        found = sorted(overlay.conflicts, key=lambda each: each.split()[0] not in setup.script.mentioned)
        named = "; ".join(found[:_NAMED]) + (f"; and {len(found) - _NAMED} more" if found[_NAMED:] else "")
        yield (
            f"has libraries that the job's packages do not suit: {named}. If trials use one of those, add it "
            "to runtime_env's pip, so that versions are chosen which fit together."
        )
    for name, target in setup.folders.links.items():
        if is_missing(target):
            yield f"lacks {target}, so its trials have no link {name}. Mount or copy it to that path."
    if package and (missing := package.missing_originals()):
        named = ", ".join(missing[:_NAMED]) + (", ..." if len(missing) > _NAMED else "")
        yield (
            f"lacks what lies beside the code and is too large to ship: {named}. If trials read that, mount "
            "or copy it to that path. If not, name it in .trialyardignore; what trials write under that name "
            "is then not kept."
        )
    if not setup.folders.start_in_trial_dir and not os.path.isdir(setup.cwd):
        yield (
            f"lacks {setup.cwd}, so there relative paths lead to {os.getcwd()}, and files written there are "
            "not kept. Pass runtime_env={'working_dir': '.'} to give each trial a copy of that folder."
        )
