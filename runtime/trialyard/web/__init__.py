"""The dashboard, the Prometheus metrics, a sweep's report and the table for notebooks."""
