# The released YOLOv4-tiny architecture. As in its .cfg, both levels have the anchor [81, 82].
data: {size: 416, resize: stretch}
model:
  backbone: {kind: tiny, activation: leaky}
  neck: {kind: fpn, width: 0.5, convs: 1, context: none, activation: leaky}
  head:
    anchors:
      - [[23, 27], [37, 58], [81, 82]]
      - [[81, 82], [135, 169], [344, 319]]
    xy_scale: 1.05
    size_decoding: exp
loss:
  class_weight: 1
  assign: {kind: iou_threshold}
