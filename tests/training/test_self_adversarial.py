import copy

import numpy as np
import torch
from torch.nn import functional

from yolo4.data.images import read_image
from yolo4.serialization.load import load_torch_model
from yolo4.training.self_adversarial import perturb_images


def test_perturbation_is_a_normalized_gradient_step_toward_zero_objectness(trained_run):
    model = load_torch_model(trained_run).network
    paths = sorted((trained_run.folder / "data/val/images").iterdir())[:8]
    pixels = torch.tensor(np.array([read_image(path) for path in paths])).permute(0, 3, 1, 2)
    images = (0.25 + functional.interpolate(pixels / 510, 160)).requires_grad_()
    initial_state = copy.deepcopy(model.state_dict())

    def compute_objectness_losses(inputs):
        logits = model(inputs).objectness_logits
        losses = functional.binary_cross_entropy_with_logits(
            logits, torch.zeros_like(logits), reduction="none"
        )
        return losses.sum(1)

    initial_losses = compute_objectness_losses(images)
    (gradient,) = torch.autograd.grad(initial_losses.sum(), images)
    step = 0.003 * gradient / gradient.square().mean((1, 2, 3), keepdim=True).sqrt()
    perturbed_images = perturb_images(model, images, 0.003)
    torch.testing.assert_close(perturbed_images, (images - step).clamp(0, 1), atol=1e-4, rtol=0)
    assert (compute_objectness_losses(perturbed_images) < initial_losses).all()
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)
