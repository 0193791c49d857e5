"""Share one Ray cluster for sweeps and training.

The names in `__all__` are the public API. Every module below this one is private.
"""

import importlib

# Type checkers know this name. Importing it from `typing` would slow the start of every Ray worker.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from trialyard.client.connection import available_resources, cluster_resources, init, nodes, shutdown
    from trialyard.client.jobs import Job, get_job
    from trialyard.client.local import LocalCluster
    from trialyard.client.reserve import reserve
    from trialyard.client.validation import validate
    from trialyard.engine.roles import start_env_runners, start_learners
    from trialyard.executor.api import resume, run, submit
    from trialyard.executor.patching import patch_tune
    from trialyard.model.errors import InfeasibleError, InvalidRequestError, TrialyardError
    from trialyard.model.resources import Bundles, Learners, Replicas, Resources
    from trialyard.model.spaces import choice, grid_search, loguniform, randint, uniform
    from trialyard.storage.results import Results, Trial, load
    from trialyard.trial.api import get_checkpoint, get_context, report, should_checkpoint

__all__ = [
    "Bundles", "InfeasibleError", "InvalidRequestError", "Job", "Learners", "LocalCluster", "Replicas",
    "Resources", "Results", "Trial", "TrialyardError", "available_resources", "choice", "cluster_resources",
    "get_checkpoint", "get_context", "get_job", "grid_search", "init", "load", "loguniform", "nodes",
    "patch_tune", "randint", "report", "reserve", "resume", "run", "should_checkpoint", "shutdown",
    "start_env_runners", "start_learners", "submit", "uniform", "validate",
]  # fmt: skip

# Each is imported on first use, so that neither a trial nor `--help` pays for Ray, gRPC or Optuna.
_HOMES = {
    "client.connection": "available_resources cluster_resources init nodes shutdown",
    "client.local": "LocalCluster",
    "engine.roles": "start_env_runners start_learners",
    "executor.api": "resume run submit",
    "executor.patching": "patch_tune",
    "client.jobs": "Job get_job",
    "client.reserve": "reserve",
    "storage.results": "Results Trial load",
    "client.validation": "validate",
    "model.errors": "InfeasibleError InvalidRequestError TrialyardError",
    "model.resources": "Bundles Learners Replicas Resources",
    "model.spaces": "choice grid_search loguniform randint uniform",
    "trial.api": "get_checkpoint get_context report should_checkpoint",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
