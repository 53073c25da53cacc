# The slow script that people start from: one image an update, through a DataLoader and stock Lightning.
trainer:
  max_epochs: 15
model:
  lr: 0.001
  momentum: 0.0
data:
  batch_size: 1
  resident: false
  num_workers: 2
