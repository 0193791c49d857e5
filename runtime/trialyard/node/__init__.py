"""What runs on each machine: starting and stopping a node, its agent, and what it detects and measures."""
