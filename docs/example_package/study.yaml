base: small
factors:
  gain: {model.neck.attention: my_package.blocks:Gain}
  wasserstein: {loss.box: my_package.losses:compute_wasserstein_loss}
