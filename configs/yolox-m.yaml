# YOLOX-M, fine-tuned from its COCO weights.
extends: yolox-s
model: {width: 0.75, depth: 0.67, neck: {convs: 2}}
train: {weights: yolox-m-coco}
