# The YOLOv4 paper's Table 4 (Bochkovskiy et al. 2020), with its published metrics on COCO test-dev.
# At the paper's length, each run takes days on a GPU: check --dry-run, and set train.epochs.
base: yolov4-paper
set:
  data.size: 512
  model.backbone: {kind: cspresnext, activation: leaky}
  model.neck.width: 0.25
  nms.kind: greedy
  loss.box: mse
seeds: 3
factors:
  S: {on: {model.head.xy_scale: [1.2, 1.1, 1.05]}, off: {model.head.xy_scale: 1}}
  M: {on: {augment.mosaic: 0.5}, off: {augment.mosaic: off}}
  IT: {on: {loss.assign.kind: iou_threshold}, off: {loss.assign.kind: best_anchor}}
  GA:
    on: {train.lr: 0.00261, train.momentum: 0.949}
    off: {train.lr: 0.01, train.momentum: 0.9}
  LS: {loss.label_smoothing: on}
  CBN: {train.cmbn: on}
  CA: {train.schedule: cosine}
  DM: {train.dynamic_batch: on}
  OA:  # off is YOLOv3's anchors
    on: {model.head.anchors: auto}
    off:
      model.head.anchors:
        - [[10, 13], [16, 30], [33, 23]]
        - [[30, 61], [62, 45], [59, 119]]
        - [[116, 90], [156, 198], [373, 326]]
  GIoU: {loss.box: giou}
  DIoU: {loss.box: diou}
  CIoU: {loss.box: ciou}
rows:
  - {on: [], published: {AP: 38.0, AP50: 60.0, AP75: 40.8}}
  - {on: [S], published: {AP: 37.7, AP50: 59.9, AP75: 40.5}}
  - {on: [M], published: {AP: 39.1, AP50: 61.8, AP75: 42.0}}
  - {on: [IT], published: {AP: 36.9, AP50: 59.7, AP75: 39.4}}
  - {on: [GA], published: {AP: 38.9, AP50: 61.7, AP75: 41.9}}
  - {on: [LS], published: {AP: 33.0, AP50: 55.4, AP75: 35.4}}
  - {on: [CBN], published: {AP: 38.4, AP50: 60.7, AP75: 41.3}}
  - {on: [CA], published: {AP: 38.7, AP50: 60.7, AP75: 41.9}}
  - {on: [DM], published: {AP: 35.3, AP50: 57.2, AP75: 38.0}}
  - {on: [S, GIoU], published: {AP: 39.4, AP50: 59.4, AP75: 42.5}}
  - {on: [S, DIoU], published: {AP: 39.1, AP50: 58.8, AP75: 42.1}}
  - {on: [S, CIoU], published: {AP: 39.6, AP50: 59.2, AP75: 42.6}}
  - {on: [S, M, IT, GA, CIoU], published: {AP: 41.5, AP50: 64.0, AP75: 44.8}}
  - {on: [M, GA, OA, CIoU], published: {AP: 36.1, AP50: 56.5, AP75: 38.4}}
  - {on: [S, M, IT, GA, OA], published: {AP: 40.3, AP50: 64.0, AP75: 43.1}}
  - {on: [S, M, IT, GA, OA, GIoU], published: {AP: 42.4, AP50: 64.4, AP75: 45.9}}
  - {on: [S, M, IT, GA, OA, CIoU], published: {AP: 42.4, AP50: 64.4, AP75: 45.9}}
