"""What the manager and an executor tell each other about a lease."""

from enum import IntEnum


class SlotState(IntEnum):
    STARTING = 0
    RUNNING = 1
    IDLE = 2


class Order(IntEnum):
    """What the manager wants of a slot, weakest first. An order stands until it is replaced."""

    KEEP = 0
    PAUSE = 1
    """Start no further trial, but keep the lease: another slot may yet be taken instead."""
    RETURN = 2
    """Start no further trial, and hand the lease back once idle."""
    EVICT = 3
    """Ask the running trial to checkpoint, then hand the lease back."""
    ENDED = 4
    """The lease is over, and its processes are being killed."""
