"""What runs on each node: detection, usage reports and the clean-up of processes."""
