# YOLOX-X, fine-tuned from its COCO weights.
extends: yolox-s
model: {width: 1.25, depth: 1.33, neck: {convs: 4}}
train: {weights: yolox-x-coco}
