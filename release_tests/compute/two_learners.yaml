# The head holds the main process and one 2-CPU learner; the worker holds the other.
head_node_type:
  name: head
  instance_type: m5.xlarge
  resources: {cpu: 3}
worker_node_types:
  - name: learner
    instance_type: m5.large
    min_workers: 1
    max_workers: 1
