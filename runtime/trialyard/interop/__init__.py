"""Adapters for the training code that people already have."""
