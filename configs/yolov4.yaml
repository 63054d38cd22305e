# The released YOLOv4 architecture, with its anchors and its label assignment.
data: {size: 608, resize: stretch}
model:
  backbone: {kind: cspdarknet, activation: mish}
  neck: {kind: pan, width: 0.5, convs: 5, context: spp, activation: leaky}
  head:
    anchors:
      - [[12, 16], [19, 36], [40, 28]]
      - [[36, 75], [76, 55], [72, 146]]
      - [[142, 110], [192, 243], [459, 401]]
    xy_scale: [1.2, 1.1, 1.05]
    size_decoding: exp
loss:
  class_weight: 1
  assign: {kind: iou_threshold}
