"""The driver's side of a job: the tick loop, slots, search, the experiment store and results."""
