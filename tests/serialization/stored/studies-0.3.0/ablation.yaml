set:
  device: cpu
  data.size: 64
  model.layers:
    - convolutional filters=4 size=4 stride=4 batch_normalize=1 activation=leaky
    - convolutional filters=4 size=4 stride=4 batch_normalize=1 activation=leaky
    - convolutional filters=8 size=2 stride=2 batch_normalize=1 activation=leaky
    - convolutional filters=6 size=1 activation=linear
    - yolo
  model.head.anchors: [[[32, 32]]]
  train.batch: 2
  train.epochs: 4
seeds: 1
factors:
  strict: {nms.iou: 0.1}
  giou: {loss.box: giou}
