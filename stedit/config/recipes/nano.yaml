# A small FLUX transformer from scratch: no GPU, no download, minutes on two cores.
name: nano
seed: 0

data:
  dataset: synthetic
  languages: [en]
  seed: 0
  singles: 2048
  pairs: 16384
  validation: 128
  test: 512
  words: null
  mixed: false

inputs:
  view: window
  layout: channel
  width: 192
  height: 48
  margin: [8, 4]
  glyph_font: DejaVuSans

model:
  double_blocks: 1
  single_blocks: 2
  heads: 4
  rope_axes: [4, 10, 18]
  prediction: clean
  luma_channels: 20
  chroma_channels: 6
  level_exposure: true
  text_tokens: 2

pretrain:
  steps: 600
  epochs: null
  paired: false
  # With a style prompt, a single image would show the model its own answer.
  prompts: {glyph: true, style: false}
  objective:
    kind: flow
    loss: squared
    time: logit_normal
    time_mean: 2.5
    time_std: 1.5
    path_noise: 1.0
  stretch: 0.0
  dropout: 0.0

cooldown:
  steps: 2200
  epochs: null
  paired: true
  prompts: {glyph: true, style: true}
  objective:
    kind: flow
    # The squared loss leaves blotches on plain backgrounds.
    loss: absolute
    time: logit_normal
    time_mean: 2.5
    time_std: 1.5
    path_noise: 1.0
  stretch: 0.0
  dropout: 0.0

train:
  steps: null
  batch_size: 16
  micro_batch_size: null
  optimizer: adamw
  learning_rate: 0.002
  warmup: 0.04
  decay: 0.6
  betas: [0.9, 0.95]
  weight_decay: 0.0
  gradient_clip: 1.0
  precision: fp32
  device: cpu
  workers: 1
  zero_stage: 2
  activation_checkpointing: false
  offload: none
  encoder_gpus: 0
  wait_minutes: 0
  checkpoint_every: 500
  log_every: 20
  validate_every: 500
  validation_samples: 32

sampler:
  steps: 2
  shift: 3.0
  guidance: 1.0

wandb:
  mode: auto
  project: stedit
