"""Replays a trace of GPU requests through the production scheduler, to measure packing."""
