"""The calls that start a `Learners` trial's actors. Ray is imported only if there are any."""

from typing import Any

from trialyard.trial.api import current_session


def start_learners(actor_class: type, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Ray actor handles by rank, each holding one learner's bundle. They end with the attempt."""
    return _start("learners", actor_class, args, kwargs)


def start_env_runners(actor_class: type, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Ray actor handles by rank, each holding one env runner's bundle. They end with the attempt."""
    return _start("env_runners", actor_class, args, kwargs)


def _start(role: str, actor_class: type, args: Any, kwargs: Any) -> list[Any]:
    session = current_session(f"start_{role}")
    if not getattr(session.setup, role):
        return []
    from trialyard.engine.inside import start_role

    return start_role(role, session.setup, session.trial, actor_class, args, kwargs)
