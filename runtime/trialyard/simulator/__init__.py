"""Trace replay and fault simulation, over the production core."""
