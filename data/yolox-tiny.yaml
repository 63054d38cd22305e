# YOLOX-Tiny, trained on COCO by Megvii (Apache-2.0). No checksum is published.
download:
  - url: https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_tiny.pth
