# The YOLOv4 architecture with the training of `small`: Muon, dynamic assignment and weight EMA.
# The stronger augmentation is for the long runs that a model of this size needs.
extends: yolov4
data: {size: 640, resize: letterbox}
model:
  head: {anchors: auto, xy_scale: 2}
augment: {scale: 0.9, mixup: 0.15}
loss:
  class_weight: 0.4
  assign: {kind: dynamic}
train: {batch: 16, lr: 0.003}
