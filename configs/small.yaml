# A fast CSP + SPP + PAN detector: the one to start from. `yolo4 options` lists every option.
model:
  backbone: {kind: lean}
  neck: {kind: pan, context: spp}
