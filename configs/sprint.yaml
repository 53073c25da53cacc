# The soonest to 90%, on whatever hardware is there; docs/performance.md has the evidence.
trainer:
  accelerator: auto
  precision: bf16-mixed
  max_epochs: 1
model:
  num_layers: 1
  hidden_size: 576
  activation: abs
  lr: 0.16
  output_lr: 0.18
  momentum: 0.84
  nesterov: true
  schedule: linear
  warmup: 0.1
  label_smoothing: 0.09
  pixel_power: 0.5
  whitening: 4.0
  patterns: 20
  init_radius: 3.0
  init_waves: true
data:
  batch_size: 128
