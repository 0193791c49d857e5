"""Which of the warnings from a sweep's slots the user sees, so that none is repeated for each trial."""

from trialyard.model.messages import Warned, Wrote, trial_id
from trialyard.text import printable

_REMEMBERED_FILES = 100_000


class TrialWarnings:
    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._writers: dict[str, int] = {}
        """The trial that first wrote each file of the shared starting folder."""

    def due(self, message: Warned | Wrote) -> list[str]:
        warned = self._clash(message) if isinstance(message, Wrote) else message
        if not warned or warned.key in self._shown:
            return []
        self._shown.update(filter(None, [warned.key]))
        return [printable(warned.text)]

    def _clash(self, wrote: Wrote) -> Warned | None:
        for path in wrote.paths:
            if (other := self._writers.get(path, wrote.trial)) != wrote.trial:
                return Warned(
                    f"{trial_id(other)} and {trial_id(wrote.trial)} both write {path} in the folder "
                    "that all trials start in, so one overwrites the other's. Pass chdir_to_trial_dir=True "
                    "to give each a folder of its own, or write under ty.get_context().trial_dir.",
                    key="clash",
                )
            if len(self._writers) < _REMEMBERED_FILES:
                self._writers[path] = wrote.trial
        return None
