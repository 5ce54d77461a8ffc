# A small DiffSTE from scratch, which writes up to six capitals: no GPU and no download.
name: diffste-nano
seed: 0

data:
  dataset: synthetic
  languages: [en]
  seed: 0
  singles: 12288
  pairs: 0
  validation: 128
  test: 512
  words:
    looks:
      colors: 256
      fonts: [DejaVuSans, DejaVuSans-Bold, DejaVuSans-BoldOblique, DejaVuSerif-Bold]
    side: 192
    alphabet: ABCDEFGHIJKLMNOPQRSTUVWXYZ
    longest: 6
    spacing: even
  mixed: true

inputs:
  view: window
  layout: plain
  width: 96
  height: 48
  margin: [4, 10]
  glyph_font: DejaVuSans

model:
  widths: [96]
  layers: 1
  heads: 4
  luma_channels: 24
  chroma_channels: 14
  instruction_width: 64
  text_tokens: 32
  alphabet: ABCDEFGHIJKLMNOPQRSTUVWXYZ
  longest: 6
  characters: true
  character_width: 64
  character_heads: 8

pretrain:
  steps: 1500
  epochs: null
  paired: false
  prompts: {glyph: false, style: false, instruction: both}
  objective:
    kind: flow
    loss: squared
    time: logit_normal
    time_mean: 2.5
    time_std: 1.5
    path_noise: 0.0
  stretch: 0.0
  dropout: 0.0

cooldown: null

train:
  steps: null
  batch_size: 32
  micro_batch_size: null
  optimizer: muon
  learning_rate: 0.002
  warmup: 0.02
  decay: 0.6
  betas: [0.9, 0.95]
  weight_decay: 0.05
  gradient_clip: 0.0
  precision: fp32
  device: cpu
  workers: 1
  zero_stage: 1
  activation_checkpointing: false
  offload: none
  encoder_gpus: 0
  wait_minutes: 0
  checkpoint_every: 500
  log_every: 20
  validate_every: 500
  validation_samples: 32

sampler:
  steps: 3
  shift: 3.0
  guidance: 1.0

wandb:
  mode: auto
  project: stedit
