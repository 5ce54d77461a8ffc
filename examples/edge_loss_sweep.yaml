# Does the edge loss help? The first trial is the recipe without it.
phase: pretrain
trials: 2
rungs: 1
space:
  plugins.losses: {choice: [[], [examples.edge_loss:compute_edge_loss]]}
