"""Runs the production scheduler on recorded work.

`fill.py` measures packing on a trace of GPU requests. `replay.py` measures how soon the elastic jobs of a
timed workload finish.
"""
