base: finished/config.yaml
grid: {model.lr: [0.02]}
seeds: [3]
