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

- name: rllib_cartpole
  cluster: {cluster_compute: compute/two_learners.yaml}
  run:
    script: python workloads/rllib_cartpole.py
    timeout: 1800
    wait_for_nodes: {num_nodes: 2, timeout: 120}
  smoke_test:
    run: {timeout: 600}

- name: tune_examples
  cluster: {cluster_compute: compute/one_node.yaml}
  run:
    script: python workloads/tune_examples.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

# From here on, a script that needs a cluster starts its own, since it kills nodes or times it whole.
- name: chaos
  run:
    script: python workloads/chaos.py
    timeout: 3600
  smoke_test:
    run: {timeout: 600}

- name: against_tune
  group: benchmarks
  run:
    script: python benchmarks/against_tune.py
    timeout: 7200
  smoke_test:
    run: {timeout: 600}

- name: tune_scripts
  group: benchmarks
  run:
    script: python benchmarks/tune_scripts.py
    timeout: 3600
  smoke_test:
    run: {timeout: 600}

- name: long_sweep
  group: benchmarks
  run:
    script: python benchmarks/long_sweep.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: many_slots
  group: benchmarks
  run:
    script: python benchmarks/many_slots.py
    timeout: 900
  smoke_test:
    run: {timeout: 600}

- name: first_result
  group: benchmarks
  run:
    script: python benchmarks/first_result.py
    timeout: 900
  smoke_test:
    run: {timeout: 600}

- name: big_checkpoint
  group: benchmarks
  run:
    script: python benchmarks/big_checkpoint.py
    timeout: 900
  smoke_test:
    run: {timeout: 600}

- name: submitted_jobs
  group: benchmarks
  run:
    script: python benchmarks/submitted_jobs.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: agent_watch
  group: benchmarks
  run:
    script: python benchmarks/agent_watch.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: packing
  group: benchmarks
  run:
    script: python benchmarks/packing.py
    timeout: 3600
  smoke_test:
    run: {timeout: 600}

- name: elastic
  group: benchmarks
  run:
    script: python benchmarks/elastic.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: core_scale
  group: benchmarks
  run:
    script: python benchmarks/core_scale.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: manager_scale
  group: benchmarks
  run:
    script: python benchmarks/manager_scale.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: dashboard_scale
  group: benchmarks
  run:
    script: python benchmarks/dashboard_scale.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}

- name: long_history
  group: benchmarks
  run:
    script: python benchmarks/long_history.py
    timeout: 1800
  smoke_test:
    run: {timeout: 600}
