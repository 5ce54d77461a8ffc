# `fast` as a LoRA, for one GPU.
# FLUX.1-Fill-dev is gated and non-commercial, and its licence also restricts serving.
base: fast
name: lora

data:
  singles: 80000

model:
  lora_rank: 32

# In steps, because one epoch of a small dataset would teach nothing.
pretrain: {steps: 10000, epochs: null}
cooldown: {steps: 5000, epochs: null}

train:
  batch_size: 8
  optimizer: adamw
  learning_rate: 1.0e-4
  warmup: 0.01
  workers: 1
  zero_stage: 2
  checkpoint_every: 500
  validate_every: 500
  # One GPU samples them all, in 30 steps each.
  validation_samples: 16
