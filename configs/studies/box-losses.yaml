# Each box loss against YOLOv3's squared error.
base: small
set: {data.size: 320, train.epochs: 20, loss.box: mse}
design: add_one
factors:
  smooth-l1: {loss.box: smooth_l1}
  iou: {loss.box: iou}
  log-iou: {loss.box: log_iou}
  giou: {loss.box: giou}
  diou: {loss.box: diou}
  ciou: {loss.box: ciou}
