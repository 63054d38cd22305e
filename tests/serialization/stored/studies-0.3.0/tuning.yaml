set: {device: cpu, train.weights: ../run-1/last.safetensors, train.batch: 4, train.epochs: 1}
trials: 1
ranges:
  train.lr: {low: 0.001, high: 0.03, log: true}
  loss.assign.top_k: {low: 4, high: 12}
