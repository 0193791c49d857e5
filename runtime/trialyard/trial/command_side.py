"""The files through which a command talks to its trial, and a Python command's use of them."""

import signal
import tempfile
import threading
import time
from pathlib import Path

from trialyard.model.metrics import encode, plain_metrics
from trialyard.trial.scratch import checked_checkpoint, copy_checkpoint

REPORT_VARIABLE, CHECKPOINT_VARIABLE = "TRIALYARD_REPORT_FILE", "TRIALYARD_CHECKPOINT_DIR"
OFFER_KEY = "trialyard_checkpoint"
"""In a report, the name of a folder in `Exchange.offers` that is its checkpoint. It goes once it is taken."""
TERMINATED = 128 + signal.SIGTERM
_POLL_SECONDS = 0.005


class Exchange:
    """One attempt's folder."""

    def __init__(self, path: Path) -> None:
        self.reports, self.state, self.offers = path / "reports.jsonl", path / "checkpoint", path / "offers"
        self.give_way = path / "give-way"
        """It exists from just before the SIGTERM that asks for that, until the attempt is over."""

    @property
    def env(self) -> dict[str, str]:
        return {REPORT_VARIABLE: str(self.reports), CHECKPOINT_VARIABLE: str(self.state)}


class CommandSide:
    """What `Session` is to a function. Any call about checkpoints defers our SIGTERM to the next of them."""

    def __init__(self, exchange: Exchange, rank: int) -> None:
        self._exchange, self._rank = exchange, rank

    @property
    def checkpoint(self) -> Path | None:
        self._defer_sigterm()
        return self._exchange.state if any(self._exchange.state.glob("*")) else None

    def should_checkpoint(self) -> bool:
        self._defer_sigterm()
        return self._exchange.give_way.exists()

    def report(self, metrics: object, checkpoint: object = None) -> None:
        plain = plain_metrics(metrics)
        if checkpoint is not None:
            self._defer_sigterm()
        if self._rank:
            return
        offer = None if checkpoint is None else self._offer(checkpoint)
        line = encode(plain | {OFFER_KEY: offer.name} if offer else plain)
        with self._exchange.reports.open("ab", buffering=0) as reports:
            reports.write(f"{line}\n".encode())
        if offer:
            while offer.exists():
                time.sleep(_POLL_SECONDS)
            if self.should_checkpoint():
                raise SystemExit(TERMINATED)

    def _offer(self, checkpoint: object) -> Path:
        source = checked_checkpoint(checkpoint)
        offer = tempfile.mkdtemp(dir=self._exchange.offers)
        copy_checkpoint(source, offer)
        return Path(offer)

    def _defer_sigterm(self) -> None:
        """A handler of the user's own stays, and only the main thread may set one."""
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        if not self._exchange.give_way.exists():
            raise SystemExit(TERMINATED)
