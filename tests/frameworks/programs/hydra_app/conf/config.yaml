defaults:
  - optimizer: momentum
  - _self_

data: line.csv
epochs: 4
checkpoint_dir: ${hydra:runtime.output_dir}

hydra:
  job:
    chdir: true
