# The paper's model on a window around the region: 320 tokens for each sample, not 1,856.
# FLUX.1-Fill-dev is gated and non-commercial, and its licence also restricts serving.
base: paper
name: fast

inputs:
  view: window
  layout: channel
  width: 512
  height: 128
  margin: [32, 16]

model:
  text_tokens: 64
  # As TextFlux and FLUX-Text do. Sampling stays at 30.
  training_guidance: 1

pretrain:
  objective: {time_mean: 0.5}

cooldown:
  # Only a bridge uses the path's noise.
  objective: {kind: flow, time: logit_normal, time_mean: 0.5, path_noise: 1.0}

train:
  micro_batch_size: null
  checkpoint_every: 2000
  validate_every: 2000
  log_every: 20
