# The paper's settings, for 8 GPUs of 80 GB. docs/method.md gives the reading of each open point.
# FLUX.1-Fill-dev is gated and non-commercial, and its licence also restricts serving.
name: paper
seed: 42

# As many scenes as the paper has photos. Give real data with --dataset.
data:
  dataset: synthetic
  languages: [en, zh]
  seed: 42
  singles: 3000000
  pairs: 4000
  validation: 128
  test: 2000
  words: null
  mixed: false

inputs:
  view: whole
  layout: canvas
  width: 512
  height: 512
  margin: [0, 0]
  glyph_font: DejaVuSans

model:
  base: black-forest-labs/FLUX.1-Fill-dev
  text_tokens: 512
  task: Write the given text in the marked region, in the style of the original text.
  guidance: 30
  training_guidance: null
  lora_rank: null

pretrain:
  steps: null
  epochs: 1
  paired: false
  prompts: {glyph: true, style: false}
  objective:
    kind: flow
    loss: squared
    time: logit_normal
    # The log of FLUX's shift for 1,344 image tokens, so that training matches sampling.
    time_mean: 0.68
    time_std: 1.0
    path_noise: 0.0
  stretch: 0.0
  dropout: 0.0

cooldown:
  steps: null
  epochs: 10
  paired: true
  prompts: {glyph: true, style: true}
  objective:
    kind: bridge
    loss: squared
    time: uniform
    time_mean: 0.68
    time_std: 1.0
    path_noise: 0.0
  stretch: 0.0
  dropout: 0.0

train:
  steps: null
  batch_size: 64
  # The paper accumulates 8 passes of 1. One pass of 8 has the same gradient, and ZeRO-3 gathers
  # every weight anew for each pass.
  micro_batch_size: 8
  optimizer: adamw8bit
  learning_rate: 2.0e-5
  warmup: 0.0
  decay: 0.0
  betas: [0.9, 0.999]
  weight_decay: 0.01
  gradient_clip: 1.0
  precision: bf16
  device: cuda
  workers: 8
  zero_stage: 3
  activation_checkpointing: true
  offload: none
  encoder_gpus: 0
  wait_minutes: 0
  checkpoint_every: 500
  log_every: 5
  validate_every: 500
  validation_samples: 64

sampler:
  steps: 30
  shift: null
  guidance: 1.0

wandb:
  mode: auto
  project: stedit
