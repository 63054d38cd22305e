# YOLOX-Nano, fine-tuned from its COCO weights.
extends: yolox-s
data: {size: 416}
model: {width: 0.25, depthwise: true}
train: {weights: yolox-nano-coco}
