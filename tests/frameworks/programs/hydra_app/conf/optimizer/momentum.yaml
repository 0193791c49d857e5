_target_: optimizers.Momentum
lr: ???
decay: 0.9
