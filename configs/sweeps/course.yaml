# A standard assignment: one plain net, and four variants that each change one thing about it.
base: baseline
set:
  trainer.max_epochs: 5
  model.hidden_sizes: [512, 256, 128]
  model.schedule: cosine
  model.lr: 0.05
  data.resident: auto  # the fast path
variants:
  512-256-128: {}
  1024-1024: {model.hidden_sizes: [1024, 1024]}
  tanh: {model.activation: tanh}
  Adam: {model.optimizer: adam, model.lr: 0.001}
  batch norm: {model.batch_norm: true}
seeds: [0, 1, 2]
