# A head for main processes, and two workers with two logical GPUs each.
head_node_type:
  name: head
  instance_type: m5.large
worker_node_types:
  - name: gpu
    instance_type: g4dn.xlarge
    min_workers: 2
    max_workers: 2
    resources: {cpu: 1, gpu: 2}
