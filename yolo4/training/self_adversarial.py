"""Self-adversarial training: images are perturbed to lower the predicted objectness."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


def perturb_images(model: nn.Module, images: Tensor, step_size: float) -> Tensor:
    """Take one gradient step toward zero objectness, with a root mean square of `step_size`.

    `model` must be in evaluation mode. Darknet uses the raw gradient, whose scale depends on the
    loss. A normalized step has the same effect with any model.
    """
    images = images.detach().requires_grad_()
    objectness_loss = softplus(model(images).objectness_logits.float()).sum()
    (gradient,) = torch.autograd.grad(objectness_loss, images)
    gradient = gradient.float()
    scale = gradient.square().mean((1, 2, 3), keepdim=True).clamp(min=1e-30).rsqrt()
    step = (gradient * (step_size * scale)).nan_to_num(0, 0, 0).to(images.dtype)
    return (images.detach() - step).clamp_(0, 1)
