# YOLOX-L, fine-tuned from its COCO weights.
extends: yolox-s
model: {width: 1, depth: 1, neck: {convs: 3}}
train: {weights: yolox-l-coco}
