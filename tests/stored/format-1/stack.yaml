base: cpu
set:
  data.source: small.npz
  data.batch_size: 64
  model.hidden_size: 8
  model.activation: tanh
  val_points: 2
  model.whitening: 0
  model.init_waves: false
  model.init_radius: 0
grid:
  model.lr:
  - 0.02
  - 0.1
  model.weight_decay:
  - 0
  - 0.01
seeds:
- 0
