# Which learning rate, weight decay and label smoothing suit the sprint recipe? Needs the `search` extra.
base: sprint
search:
  trials: 32
  space:
    model.lr: {low: 0.01, high: 0.3, log: true}
    model.weight_decay: {low: 1e-5, high: 1e-2, log: true}
    model.label_smoothing: {low: 0, high: 0.3}
keep: best
