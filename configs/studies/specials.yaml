# Seven specials from eight runs per seed. Each may increase inference latency.
base: small
set: {data.size: 320, train.epochs: 20}
design: screening
factors:
  mish:
    on: {model.backbone.activation: mish, model.neck.activation: mish}
    off: {model.backbone.activation: leaky, model.neck.activation: leaky}
  csp: {on: {model.backbone.csp: on}, off: {model.backbone.csp: off}}
  miwrc: {model.backbone.miwrc: on}
  spp: {on: {model.neck.context: spp}, off: {model.neck.context: none}}
  sam: {model.neck.attention: sam}
  pan: {on: {model.neck.kind: pan}, off: {model.neck.kind: fpn}}
  diou-nms: {nms.kind: diou}
