# COCO 2017 (Lin et al. 2014): 20 GB, and twice that while it unpacks. Terms: cocodataset.org
download:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2017.zip
  - url: http://images.cocodataset.org/zips/val2017.zip
  - url: http://images.cocodataset.org/zips/train2017.zip
unpack: .
