"""An experiment's folder: its store, its checkpoints, and the results that are read from it."""
