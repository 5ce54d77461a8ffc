# stedit sweep sweeps/cooldown.yaml
# All trials cool down one pretraining of the recipe, or the model given as --model.
phase: cooldown
trials: 12
space:
  train.learning_rate: {log_uniform: [5.0e-4, 6.0e-3]}
  train.decay: {uniform: [0.3, 0.95]}
  cooldown.objective.kind: {choice: [flow, bridge]}
  cooldown.objective.loss: {choice: [squared, absolute]}
  cooldown.objective.time_mean: {uniform: [1.0, 4.0]}
