# Pascal VOC 2007 (Everingham et al. 2010), with its train, val and test splits.
download:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
    checksum: md5:c52e279531787c972589f7e41ab4ae64
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    checksum: md5:b6e924de25625d8de591ea690078ad9f
unpack: VOCdevkit/VOC2007
