# YOLOv4 without its heads and bottom-up neck, to fine-tune from.
download:
  - url: https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v3_optimal/yolov4.conv.137
    bytes: 170038676
