# The ranges that `yolo4 tune` searches for a recipe or a config file.
ranges:
  train.lr: {low: 0.001, high: 0.03, log: true}
  train.momentum: {low: 0.7, high: 0.95}
  loss.box_weight: {low: 2, high: 12, log: true}
  loss.class_weight: {low: 0.2, high: 2, log: true}
  augment.mosaic: {low: 0, high: 1}
  augment.scale: {low: 0, high: 0.9}
  augment.saturation: {low: 0, high: 0.7}
