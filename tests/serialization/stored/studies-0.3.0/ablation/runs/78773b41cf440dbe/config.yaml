seed: 0
device: cpu
data:
  path: data
  generate: 0
  size: 64
  resize: letterbox
  val_fraction: 0.2
  split_seed: 0
  cache: auto
  workers: auto
augment:
  enabled: true
  mosaic: 1.0
  mixup: 0.0
  mixup_beta: 8.0
  cutmix: 0.0
  cutout: 0.0
  erase: 0.0
  hide_and_seek: 0.0
  gridmask: 0.0
  closing: auto
  min_visible: 0.25
  scale: 0.35
  translate: 0.1
  crop: 0.0
  flip: 0.5
  flip_vertical: 0.0
  rotate: 0.0
  brightness: 0.15
  contrast: 0.15
  saturation: 0.2
  hue: 0.015
  noise: 0.0
  blur: 0.0
  albumentations: []
  style: null
  style_share: 0.3
model:
  width: 1.0
  depth: 1.0
  backbone:
    kind: lean
    csp: true
    miwrc: false
    name: mobilenetv4_conv_small
    pretrained: false
    activation: silu
  neck:
    kind: pan
    width: 0.5
    convs: 2
    context: spp
    attention: none
    activation: silu
  head:
    anchors: [[[32.0, 32.0]]]
    xy_scale: 2.0
    size_decoding: exp
    uncertainty: none
  layers:
  - convolutional filters=4 size=4 stride=4 batch_normalize=1 activation=leaky
  - convolutional filters=4 size=4 stride=4 batch_normalize=1 activation=leaky
  - convolutional filters=8 size=2 stride=2 batch_normalize=1 activation=leaky
  - convolutional filters=6 size=1 activation=linear
  - yolo
loss:
  box: giou
  box_weight: 6.0
  objectness_weight: 1.0
  class_weight: 0.4
  objectness_target: iou
  uncertainty_weight: 0.5
  per: assigned
  focal: 0.0
  focal_alpha: 0.25
  ohem: 0.0
  label_smoothing: 0.0
  teacher: null
  teacher_weight: 0.5
  assign:
    kind: dynamic
    top_k: 10
    iou_threshold: 0.213
    ignore_iou: 0.7
    max_ratio: 4.0
drop:
  dropout: 0.0
  dropconnect: 0.0
  dropblock: 0.0
  block_size: 3
  droppath: 0.0
train:
  weights: null
  weights_cfg: null
  weights_names: null
  freeze: auto
  epochs: 4
  minutes: null
  batch: 2
  accumulate: 1
  cmbn: false
  sync_bn: false
  random_shapes: 0.0
  start_size: 1.0
  dynamic_batch: false
  adversarial: 0.0
  optimizer: muon
  lr: auto
  backbone_lr: 1.0
  adamw_lr: auto
  momentum: 0.85
  weight_decay: auto
  clip: 10.0
  schedule: linear
  warmup: 0.05
  ema: 0.05
  precision: auto
  cuda_graphs: false
  kernels: 'off'
  compile: auto
  validation_share: 0.05
nms:
  kind: greedy
  iou: 0.6
  sigma: 0.5
  voting: false
  score: auto
  max_detections: 300
inference:
  batch: 8
  precision: auto
  cuda_graphs: false
  flip: false
  scales: [1.0]
  tile: 0
  tile_overlap: 0.25
  scorer: hotcoco
