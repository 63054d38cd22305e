seed: 0
device: cpu
data:
  path: null
  generate: 20
  size: 64
  resize: letterbox
  val_fraction: 0.2
  split_seed: 0
  split_by: content
  cache: auto
  cache_directory: null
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
  rolling_pool: true
  closing: 0.2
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
  transforms: []
  style: null
  style_share: 0.3
model:
  width: 0.03
  depth: 1.0
  depthwise: false
  backbone:
    kind: lean
    csp: true
    miwrc: false
    name: mobilenetv4_conv_small
    pretrained: false
    activation: silu
  neck:
    kind: fpn
    width: 0.5
    convs: 1
    context: spp
    attention: none
    activation: silu
  head:
    kind: coupled
    center_decoding: sigmoid
    anchors: [[[7.4, 7.4], [8.6, 8.6], [10.1, 10.0]], [[11.8, 11.8], [14.3, 13.6], [14.8, 16.5]], [[18.2, 15.9], [17.3, 19.2], [20.7, 20.1]]]
    xy_scale: 2.0
    size_decoding: exp
    uncertainty: none
  layers: []
loss:
  box: ciou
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
  batch: 4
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
  precision: fp32
  cuda_graphs: auto
  kernels: auto
  compile: auto
  validation_share: 0.05
  early_stopping: 0
  loggers:
  - tensorboard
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
  cuda_graphs: auto
  flip: false
  scales: [1.0]
  tile: 0
  tile_overlap: 0.25
  scorer: hotcoco
