# stedit sweep sweeps/pretrain.yaml
# The ranges suit nano. For FLUX-Fill, search the learning rate from 5e-6 to 1e-4.
phase: pretrain
trials: 12
space:
  train.learning_rate: {log_uniform: [3.0e-4, 8.0e-3]}
  train.decay: {uniform: [0.2, 0.9]}
  pretrain.objective.time_mean: {uniform: [0.5, 3.5]}
  pretrain.objective.loss: {choice: [squared, absolute]}
