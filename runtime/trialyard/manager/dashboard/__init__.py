"""The dashboard's server. It runs on the manager's loop, so it reads the core between two ticks."""
