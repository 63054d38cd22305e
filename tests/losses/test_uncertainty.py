import math

import pytest
import torch

from tests.helpers import make_targets
from tests.losses.examples import build_head, compute_loss
from yolo4.losses.uncertainty import compute_uncertainty_loss

STRIDE = torch.tensor([8.0])


def test_kl_loss_matches_worked_example():
    """The errors are 0, ½, 2 and 0 tenths of a side, and the variances 1, e, e² and 1/e."""
    _, grid = build_head(uncertainty="kl")
    target_box, predicted_box = torch.tensor([[0.0, 0, 20, 40], [0, 2, 24, 40]])
    log_variances = torch.tensor([0.0, 1, 2, -1])
    expected_sum = 0 + (0.125 / math.e + 0.5) + (1.5 / math.e**2 + 1) - 0.5
    loss = compute_uncertainty_loss(log_variances, predicted_box, target_box, STRIDE, grid)
    assert loss.item() == pytest.approx(expected_sum / 4)


def test_gaussian_yolo_matches_normal_density_and_discounts_scores():
    head, grid = build_head(class_count=1, uncertainty="gaussian")
    target_box, predicted_box = torch.tensor([[0.0, 0, 32, 64], [0, 2, 40, 66]])
    logits = torch.tensor([0, 0, 0, 0, 1, 0.0, -1, 1, -2, 2])
    std, errors = logits[5:9].sigmoid(), torch.tensor([4 / 8, 2 / 8, math.log(40 / 32), 0])
    density = torch.distributions.Normal(0, std).log_prob(errors).exp()
    expected_loss = -0.5 * (2 - 0.25 * 0.5) * (density + 1e-9).log().mean()
    loss = compute_uncertainty_loss(logits[5:9], predicted_box, target_box, STRIDE, grid)
    torch.testing.assert_close(loss, expected_loss)

    predictions = grid.decode(head.split_logits(logits.expand(1, len(grid.table), -1)))
    expected_score = logits[4].sigmoid() * logits[9].sigmoid() * (1 - std.mean())
    torch.testing.assert_close(predictions.scores[0, 0, 0], expected_score)


@pytest.mark.parametrize("uncertainty", ["kl", "gaussian"])
def test_variance_increases_for_coordinate_with_noisy_labels(uncertainty):
    head, grid = build_head(class_count=1, uncertainty=uncertainty)
    generator = torch.Generator().manual_seed(0)
    box, noise_std = torch.tensor([30.0, 40, 70, 90]), torch.tensor([0, 0, 4, 0])
    logits = torch.zeros(1, len(grid.table), 10, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.05)
    for _ in range(150):
        targets = make_targets(box + noise_std * torch.randn(16, 1, 1, generator=generator))
        optimizer.zero_grad()
        sums, normalizer = compute_loss(logits.expand(16, -1, -1), targets, head, grid)
        (sums.sum() / normalizer).backward()
        optimizer.step()
    predictions = grid.decode(head.split_logits(logits))
    x1, y1, x2, y2 = predictions.variances[0, predictions.scores.argmax()].tolist()
    assert x2 > 5 * max(y1, y2) and 4 < x2 < 64
    if uncertainty == "kl":  # Gaussian YOLO models the center and the size, not each edge
        assert x2 > 5 * x1
