"""A lease of one bundle that a single actor holds for as long as it lives."""

from typing import Any

import ray

from trialyard.engine.group import Group
from trialyard.model.errors import TrialyardError
from trialyard.text import error_line


class SoleActor:
    def __init__(self, lease: int, bundle: dict[str, float]) -> None:
        self._group = Group(lease, [bundle])
        self._actor: Any = None

    def start(self, actor_class: type, ray_node: str) -> bool:
        """False if Ray has no room for the bundle on that node."""
        self._group.create([ray_node])
        if not self._group.is_honoured():
            return False
        # Whatever the actor's subprocesses do with Ray, they must not start a head of their own.
        env = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        self._actor = self._group.start(actor_class, (), {}, 0, env)
        return True

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Raises a `TrialyardError` if the method raises, the actor dies, or the time is up."""
        try:
            return ray.get(getattr(self._actor, method).remote(*arguments), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            raise TrialyardError(f"Its Ray worker did not answer in {timeout:g} s.") from None
        except ray.exceptions.RayError as error:
            raise TrialyardError(error_line(str(error))) from error

    def close(self) -> None:
        self._group.remove()
