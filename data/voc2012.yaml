# Pascal VOC 2012 (Everingham et al. 2015), with its train and val splits.
download:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
    checksum: md5:6cd6e144f989b92b3379bac3b3de84fd
unpack: VOCdevkit/VOC2012
