"""Self-contained HTML: the dashboard's page, a sweep's report and the table for notebooks."""
