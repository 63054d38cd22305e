# Eleven freebies from twelve runs per seed. None of them changes the cost of inference.
base: small
set: {data.size: 320, train.epochs: 20}
design: screening
factors:
  mosaic: {on: {augment.mosaic: on}, off: {augment.mosaic: off}}
  mixup: {augment.mixup: 0.5}
  cutmix: {augment.cutmix: 0.5}
  label-smoothing: {loss.label_smoothing: on}
  dropblock: {drop.dropblock: on}
  ciou: {on: {loss.box: ciou}, off: {loss.box: mse}}
  cosine: {train.schedule: cosine}
  grid-sensitivity: {on: {model.head.xy_scale: 2}, off: {model.head.xy_scale: 1}}
  dynamic-assignment: {on: {loss.assign.kind: dynamic}, off: {loss.assign.kind: iou_threshold}}
  self-adversarial: {train.adversarial: on}
  weight-average: {on: {train.ema: 0.05}, off: {train.ema: off}}
