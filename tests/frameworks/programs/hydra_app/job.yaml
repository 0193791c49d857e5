name: sweep
command: python train.py optimizer.lr={lr} checkpoint_dir=$TRIALYARD_CHECKPOINT_DIR
param_space:
  lr: {grid_search: [0.01, 0.03]}
metric: loss
mode: min
adaptive: true
