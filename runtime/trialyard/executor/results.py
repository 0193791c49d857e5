"""The names that format 1 gave results. They stay so that plain `pickle` loads what users saved then."""

from trialyard.storage.results import Results, Trial, load

__all__ = ["Results", "Trial", "load"]
