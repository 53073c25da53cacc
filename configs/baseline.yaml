# The usual advice, and no other trick: a DataLoader, stock Lightning, a constant rate, pixels in [-1, 1].
trainer:
  max_epochs: 15
model:
  lr: 0.01
  momentum: 0.9
data:
  batch_size: 128
  resident: false
  num_workers: 4
