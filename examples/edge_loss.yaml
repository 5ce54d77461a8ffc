# nano with the plug-ins of edge_loss.py. The checkout must be on PYTHONPATH.
base: nano

plugins:
  losses: [examples.edge_loss:compute_edge_loss]
  augmentations: [examples.edge_loss:blur_sample]
  callbacks: [examples.edge_loss:log_noise_loss_ratio]

extra:
  edge_weight: 0.1
  blur_probability: 0.1
