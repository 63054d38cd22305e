# A few freebies, in minutes on a CPU. Without --data, it runs on synthetic shapes.
base: demo
set: {train.epochs: 5}
design: leave_one_out
seeds: 4
factors:
  mosaic: {on: {augment.mosaic: on}, off: {augment.mosaic: off}}
  ciou: {on: {loss.box: ciou}, off: {loss.box: mse}}
  dynamic-assignment: {on: {loss.assign.kind: dynamic}, off: {loss.assign.kind: best_anchor}}
  diou-nms: {on: {nms.kind: diou}, off: {nms.kind: greedy}}
