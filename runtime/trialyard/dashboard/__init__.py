"""The read-only web page and the Prometheus metrics that the manager serves."""
