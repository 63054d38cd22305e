# YOLOv4 with the settings of its paper and its released .cfg, for COCO.
extends: yolov4
augment:
  mosaic: 0.5
  closing: 0
  min_visible: 0
  crop: 0.3
  scale: 0.3
  brightness: 0.5
  contrast: 0
  saturation: 0.5
  hue: 0.1
loss:
  # Darknet's iou_normalizer of 0.07 scales gradients that are about 50 times autograd's.
  box_weight: 3.5
  objectness_target: one
  per: image
train:
  epochs: 271  # 500,500 steps of 64 images from train2017
  batch: 8
  accumulate: 8
  random_shapes: 0.4
  optimizer: sgd
  lr: 0.0013  # the paper's search found 0.00261, which the released .cfg halved to avoid NaNs
  momentum: 0.949
  weight_decay: 0.0005
  clip: 0
  schedule: step
  warmup: 0.002
  ema: 0
nms: {kind: diou}
