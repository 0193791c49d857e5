"""The folder that one rank of a slot has on its node. The agent removes it with the lease."""

import hashlib
import pickle
from pathlib import Path

from trialyard.trial.messages import Setup


class Spool:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.trainable, self.space = self.path / "trainable", self.path / "space"
        self.socket = f"\0trialyard-{hashlib.sha256(bytes(self.path)).hexdigest()[:32]}"
        """Abstract, since a socket's path holds only 107 bytes."""

    def fill(self, setup: Setup, trainable: bytes, space: bytes) -> None:
        (self.path / "setup").write_bytes(pickle.dumps(setup))
        self.trainable.write_bytes(trainable)
        self.space.write_bytes(space)

    def setup(self) -> Setup:
        setup: Setup = pickle.loads((self.path / "setup").read_bytes())
        return setup

    def restored(self, trial: int) -> Path:
        return self.path / f"checkpoint-{trial}"
