# A larger `nano` that also learns slant and weight, in under an hour on two cores.
base: nano
name: micro

data:
  singles: 4096
  pairs: 81920

model:
  double_blocks: 0
  single_blocks: 5
  heads: 5
  luma_channels: 32
  chroma_channels: 3

pretrain:
  steps: 300

cooldown:
  steps: 8000
  # Nearly all its work is the one step from pure noise.
  objective: {time_mean: 5.0}

train:
  batch_size: 32
  # In equal time, AdamW had not begun to follow slant where Muon had.
  optimizer: muon
  weight_decay: 0.3
  gradient_clip: 0
  workers: 2
  checkpoint_every: 1000
  validate_every: 1000

sampler:
  steps: 1
