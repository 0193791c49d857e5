"""Sweeps of commands, described by a job file."""
