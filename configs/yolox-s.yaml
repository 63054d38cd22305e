# YOLOX-S, fine-tuned from its COCO weights.
data: {size: 640}
model:
  width: 0.5
  depth: 0.33
  backbone: {kind: yolox}
  neck: {kind: csp_pan, width: 1, convs: 1, context: none}
  head: {kind: decoupled, anchors: none, center_decoding: linear}
train:
  weights: yolox-s-coco
  weight_decay: 0.05
  freeze: off
