# One accurate net; docs/performance.md has the evidence.
trainer:
  accelerator: gpu
  precision: bf16-mixed
  max_epochs: 30
model:
  num_layers: 2
  hidden_size: 1024
  lr: 0.3
  momentum: 0.9
  nesterov: true
  weight_decay: 2e-4
  schedule: linear
  warmup: 0.15
  label_smoothing: 0.1
  pixel_power: 0.5
  whitening: 1.0
  init_radius: 1.5
  distance_decay: 4e-3
data:
  batch_size: 256
  flip: 0.5
  shift: 1
  shift_share: 0.5
