# stedit sweep sweeps/sampling.yaml
# It trains nothing: each trial scores the best model, or --model, with another sampler.
phase: sampling
trials: 12
space:
  sampler.steps: {integer: [1, 8]}
  sampler.shift: {log_uniform: [0.5, 12.0]}
