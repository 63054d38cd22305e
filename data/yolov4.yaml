# YOLOv4, trained on COCO. Its training images include some of val2017.
download:
  - url: https://github.com/AlexeyAB/darknet/releases/download/yolov4/yolov4.weights
    checksum: sha1:0143deb6c46fcc7f74dd35bf3c14edc3784e99ee
