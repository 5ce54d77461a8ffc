# DiffSTE with its paper's settings, for 8 GPUs. docs/method.md gives the reading of each open point.
name: diffste
seed: 0

# With --dataset, real photos train beside these scenes.
data:
  dataset: synthetic
  languages: [en]
  seed: 0
  singles: 600000
  pairs: 0
  validation: 200
  test: 1000
  words:
    looks:
      colors: 949
      # The paper has 100 Google fonts. These come with matplotlib; list your own by name or file.
      fonts: [DejaVuSans, DejaVuSansMono, DejaVuSerif, STIXGeneral, cmr10, cmss10, cmtt10]
    side: 256
    alphabet: null
    longest: 12
    spacing: own
  mixed: true

inputs:
  view: crop
  layout: plain
  width: 256
  height: 256
  margin: [0, 0]
  glyph_font: DejaVuSans

model:
  base: stable-diffusion-v1-5/stable-diffusion-inpainting
  alphabet: >-
    abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 !"#$%&'()*+,-./:;<=>?@[\]^_`{|}~
  longest: 16
  characters: true
  character_width: 32
  character_heads: 8

pretrain:
  steps: null
  epochs: 15
  paired: false
  prompts: {glyph: false, style: false, instruction: both}
  objective:
    kind: flow
    loss: squared
    time: uniform
    time_mean: 0.0
    time_std: 1.0
    path_noise: 0.0
  stretch: 1.0
  dropout: 0.1

cooldown: null

train:
  steps: null
  batch_size: 256
  micro_batch_size: null
  optimizer: adamw
  learning_rate: 5.0e-5
  warmup: 0.0
  decay: 0.0
  betas: [0.9, 0.999]
  weight_decay: 0.01
  gradient_clip: 1.0
  precision: bf16
  device: cuda
  workers: 8
  zero_stage: 2
  activation_checkpointing: false
  offload: none
  encoder_gpus: 0
  wait_minutes: 0
  checkpoint_every: 2000
  validate_every: 2000
  log_every: 20

sampler:
  steps: 30
  shift: null
  guidance: 7.5

wandb:
  mode: auto
  project: stedit
