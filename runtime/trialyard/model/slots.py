"""What the manager and a driver send each other about a lease."""

from enum import IntEnum, StrEnum

GROUP_PREFIX = "trialyard-lease-"
"""With the lease's number, it is the name of its placement group."""


def lease_of_group(name: str) -> int | None:
    number = name.removeprefix(GROUP_PREFIX)
    return int(number) if number != name and number.isdecimal() else None


class SlotActivity(IntEnum):
    """What a slot is doing, as far as the manager needs to know."""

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


class Ending(StrEnum):
    """Why a lease ended."""

    RETURNED = "returned"
    """Its job had no more use for it."""
    RECALLED = "recalled"
    """The manager asked for it back, and got it between two trials."""
    PREEMPTED = "preempted"
    """Its trial was asked to checkpoint and give way, and did."""
    RESIZED = "resized"
    """As preempted, but a lease of another size follows it."""
    KILLED = "killed"
    """Its trial was asked to give way, and the grace period ran out."""
    TIMED_OUT = "timed out"
    """Its trial passed the queue's `max_trial_time` and, if it is adaptive, its grace period too."""
    NODE_LOST = "node lost"
    JOB_ENDED = "job ended"
    REBOOKED = "rebooked"
    """Before its node had heard of it, a Ray worker outside all leases took one of its GPUs."""
    OUT_OF_MEMORY = "out of memory"
    """The agent killed its trial, because the node ran out or the trial passed its limit."""
    GPU_LOST = "gpu lost"
    IDLE = "idle"
    """Its GPUs were idle for the queue's `idle_gpu_timeout`, and then for its grace period."""
    UNATTENDED = "unattended"
    """It had no trial to run, and its driver was suspended, as by Ctrl-Z."""
