# The YOLOv4 paper's Table 5 (Bochkovskiy et al. 2020), with its published metrics on COCO test-dev.
# At the paper's length, each run takes days on a GPU: check --dry-run, and set train.epochs.
# Here RFB replaces SPP and ASFF replaces PAN, whereas the paper adds them.
base: yolov4-paper
set:
  data.size: 512
  model.backbone: {kind: cspresnext, activation: leaky}
  model.neck.width: 0.25
  model.head.anchors: auto
  train.lr: 0.00261
  nms.kind: greedy
seeds: 3
factors:
  RFB: {model.neck.context: rfb}
  SAM: {model.neck.attention: sam}
  G: {model.head.uncertainty: gaussian}
  ASFF: {model.neck.kind: asff}
rows:
  - {on: [], published: {AP: 42.4, AP50: 64.4, AP75: 45.9}}
  - {on: [RFB], published: {AP: 41.8, AP50: 62.7, AP75: 45.1}}
  - {on: [SAM], published: {AP: 42.7, AP50: 64.6, AP75: 46.3}}
  - {on: [SAM, G], published: {AP: 41.6, AP50: 62.7, AP75: 45.0}}
  - {on: [ASFF, RFB], published: {AP: 41.1, AP50: 62.6, AP75: 44.4}}
