"""What serves a slot on a node: the supervisor, the fork server and commands. Nothing here imports Ray."""
