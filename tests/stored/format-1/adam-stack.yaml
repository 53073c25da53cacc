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
  model.optimizer: adam
  model.nesterov: false
grid:
  model.lr:
  - 0.01
  - 0.03
seeds:
- 1
