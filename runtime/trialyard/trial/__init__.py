"""What a trial's own code calls. Nothing here imports Ray."""
