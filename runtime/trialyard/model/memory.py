"""What a trial's error says about its memory. Both the driver and the worker may be the one to find out."""

from collections.abc import Mapping

from trialyard.model.quantities import MEMORY, format_bytes


def describe_memory(peak: int, bundle: Mapping[str, float]) -> str:
    asked = (
        f"it asked for {format_bytes(bundle[MEMORY])}" if MEMORY in bundle else "it made no memory request"
    )
    return f"Its peak was {format_bytes(peak)}, and {asked}."


def describe_out_of_memory(peak: int, bundle: Mapping[str, float]) -> str:
    return f"The trial was killed because its node ran out of memory. {describe_memory(peak, bundle)}"
