# Are two hidden layers better than one, and at which learning rate?
base: a100
grid:
  model.num_layers: [1, 2]
  model.lr: [0.09, 0.18]
seeds: [0, 1, 2]
