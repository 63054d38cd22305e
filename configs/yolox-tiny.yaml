# YOLOX-Tiny, fine-tuned from its COCO weights.
extends: yolox-s
data: {size: 416}
model: {width: 0.375}
train: {weights: yolox-tiny-coco}
