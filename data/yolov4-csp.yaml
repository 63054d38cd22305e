# Scaled-YOLOv4's CSP model, trained on COCO, and its .cfg.
download:
  - url: https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v4_pre/yolov4-csp.weights
  - url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d78/cfg/yolov4-csp.cfg
