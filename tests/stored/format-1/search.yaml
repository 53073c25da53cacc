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
search:
  trials: 2
  space:
    model.lr:
      low: 0.01
      high: 0.2
      log: true
seeds:
- 2
keep: best
