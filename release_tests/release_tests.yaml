# trialyard release run release_tests/release_tests.yaml [--smoke-test]
- name: DEFAULTS
  team: trialyard
  frequency: nightly
  group: workloads
  cluster: {cluster_compute: compute/one_node.yaml}

- name: multi_node_learners
  cluster: {cluster_compute: compute/three_nodes.yaml}
  run:
    script: python workloads/multi_node_learners.py
    timeout: 900
    wait_for_nodes: {num_nodes: 3, timeout: 120}
  smoke_test:
    run: {timeout: 300}

- name: custom_resources
  cluster: {cluster_compute: compute/licensed.yaml}
  run:
    script: python workloads/custom_resources.py
    timeout: 900
    wait_for_nodes: {num_nodes: 3, timeout: 120}
  smoke_test:
    run: {timeout: 300}

- name: preemption
  run:
    script: python workloads/preemption.py
    timeout: 900
  smoke_test:
    run: {timeout: 300}
