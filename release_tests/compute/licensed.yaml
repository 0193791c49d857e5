# Two workers, of which only one holds licenses, and fewer than it has CPUs.
head_node:
  resources: {CPU: 0}
worker_nodes:
  - name: plain
    min_nodes: 1
    max_nodes: 1
    resources: {CPU: 2}
  - name: licensed
    min_nodes: 1
    max_nodes: 1
    resources: {CPU: 3, license: 2}
