seed_everything: 0
run_dir: null
ckpt_path: null
checkpoint_seconds: 30.0
strict: false
execution: auto
model:
  num_layers: 0
  hidden_size: 1024
  lr: 0.01
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0005
  schedule: linear
  warmup: 0.15
  label_smoothing: 0.1
  dropout: 0.0
  pixel_power: 0.5
  whitening: 0.0
  init_radius: 0.8
  fused: false
data:
  source: sample
  root: null
  download: true
  mirrors: null
  batch_size: 100
  val_size: auto
  flip: 0.0
  shift: 0
  shift_share: 0.5
  resident: auto
  num_workers: auto
trainer:
  accelerator: cpu
  precision: 32-true
  max_epochs: 1
  log_every_n_steps: 7
