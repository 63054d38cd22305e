import torch
from torchvision.ops import sigmoid_focal_loss

from tests.losses.examples import HEAD, assign_targets, compute_loss, make_example
from yolo4.losses.classification_loss import compute_bce_or_focal_loss


def compute_gradients(**settings):
    """Return the outputs, the gradients of the loss sums, and the [B, N] mask of positives."""
    logits, targets = make_example()
    targets = targets._replace(crowds=targets.crowds[:, :0])
    indices, mask = assign_targets(logits, targets)
    positive_mask = torch.zeros(logits.shape[:2], dtype=torch.bool)
    positive_mask[mask.nonzero()[:, 0], indices[mask]] = True
    sums, _ = compute_loss(logits, targets, **settings)
    sums.sum().backward()
    return HEAD.split_logits(logits), HEAD.split_logits(logits.grad), positive_mask


def test_focal_loss_matches_torchvision():
    logits, targets = 3 * torch.randn(200), torch.randint(2, (200,)).float()
    expected = sigmoid_focal_loss(logits, targets, alpha=0.3, gamma=1.5)
    torch.testing.assert_close(compute_bce_or_focal_loss(logits, targets, 1.5, 0.3), expected)


def test_ohem_trains_three_hardest_negatives_for_each_positive():
    outputs, gradients, positive_masks = compute_gradients(ohem=3)
    for image, positive_mask in enumerate(positive_masks):
        negative_logits = outputs.objectness_logits[image].masked_fill(positive_mask, -99)
        expected_mask = positive_mask.clone()
        expected_mask[negative_logits.topk(3 * int(positive_mask.sum())).indices] = True
        assert torch.equal(gradients.objectness_logits[image] != 0, expected_mask)


def test_label_smoothing_moves_targets_by_half_of_epsilon():
    outputs, gradients, positive_masks = compute_gradients(label_smoothing=0.2, class_weight=1)
    # The gradient of the cross-entropy is sigmoid(logit) − target.
    targets = (outputs.class_logits.sigmoid() - gradients.class_logits)[1, positive_masks[1]]
    expected = torch.tensor([0.1, 0.1, 0.9]).expand_as(targets)
    torch.testing.assert_close(targets.sort().values, expected)
