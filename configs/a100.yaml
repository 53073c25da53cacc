# The quick recipe. a100, t4 and cpu differ only in their hardware; docs/performance.md has the evidence.
trainer:
  accelerator: gpu
  precision: bf16-mixed
  max_epochs: 1
model:
  num_layers: 2
  hidden_size: 1024
  lr: 0.18
  momentum: 0.9
  nesterov: true
  weight_decay: 2e-4
  schedule: linear
  warmup: 0.15
  label_smoothing: 0.1
  pixel_power: 0.5
  whitening: 1.0
  init_radius: 2.0
  init_waves: true
data:
  batch_size: 192
