# trialyard run examples/job/job.yaml
command: sh descend.sh {rate} {steps}
param_space:
  rate: {grid_search: [0.01, 0.1, 0.3]}
  steps: 20
metric: loss
mode: min
resources: {cpu: 1}
adaptive: true
