# YOLOv4-tiny, trained on COCO.
download:
  - url: https://github.com/AlexeyAB/darknet/releases/download/yolov4/yolov4-tiny.weights
    checksum: sha256:cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87
