"""What browsers, notebooks and Prometheus are given: the pages, the cluster as data, and the metrics."""
