"""What any program needs to use a cluster: finding it, the job protocol, snapshots and shipping code."""
