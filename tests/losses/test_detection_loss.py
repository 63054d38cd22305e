import itertools

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import one_hot
from torchvision.ops import box_iou, complete_box_iou_loss

from tests.helpers import load_config_with_anchors, make_targets
from tests.losses.examples import GRID, HEAD, assign_targets, compute_loss, make_example
from yolo4.losses.box_loss import BOX_LOSSES
from yolo4.losses.factory import ASSIGNERS, build_loss
from yolo4.models.factory import build_model
from yolo4.structures.targets import Targets

ASSIGNER_AND_BOX_LOSS_PAIRS = list(zip(itertools.cycle(ASSIGNERS), BOX_LOSSES))


@pytest.mark.parametrize("objectness_target", ["iou", "one"])
@pytest.mark.parametrize("kind", ASSIGNERS)
def test_loss_and_gradient_match_loop_over_positives(kind, objectness_target):
    logits, targets = make_example()
    indices, positive_mask = assign_targets(logits, targets, kind=kind)
    boxes, centers = GRID.decode_boxes(HEAD.split_logits(logits)), GRID.get_priors().centers

    objectness_mask = torch.ones(logits.shape[:2])
    objectness_mask[0, (centers[:, 0] < 40) & (centers[:, 1] < 30)] = 0  # the crowd region
    if kind in ("best_anchor", "iou_threshold"):
        for image in range(2):
            objectness_mask[image, box_iou(boxes[image], targets.boxes[image]).amax(1) > 0.7] = 0
    objectness_targets = torch.zeros(logits.shape[:2])
    box_sum = class_sum = weight_sum = 0
    for image, target, rank in positive_mask.nonzero().tolist():
        index, weight = indices[image, target, rank], targets.weights[image, target]
        predicted_box, target_box = boxes[image, index][None], targets.boxes[image, target][None]
        box_sum += weight * complete_box_iou_loss(predicted_box, target_box).sum()
        label = one_hot(targets.labels[image, target], 3).float()
        class_sum += weight * cross_entropy(logits[image, index, 5:], label, reduction="sum")
        quality = box_iou(predicted_box, target_box).item() if objectness_target == "iou" else 1
        objectness_targets[image, index] = weight * quality
        objectness_mask[image, index] = 1
        weight_sum += weight
    objectness_sum = cross_entropy(
        logits[..., 4], objectness_targets, objectness_mask, reduction="sum"
    )
    expected = torch.stack([2 * box_sum, 3 * objectness_sum, 5 * class_sum]) / weight_sum

    sums, normalizer = compute_loss(
        logits,
        targets,
        assign={"kind": kind},
        objectness_target=objectness_target,
        box_weight=2,
        objectness_weight=3,
        class_weight=5,
    )
    actual = sums / normalizer
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(expected.sum(), logits)
    )


@pytest.mark.parametrize("kind", ASSIGNERS)
@pytest.mark.parametrize("box_loss", BOX_LOSSES)
def test_images_without_objects_train_only_objectness(kind, box_loss):
    logits, _ = make_example()
    targets = make_targets(torch.zeros(2, 2, 4), weights=torch.zeros(2, 2))
    sums, normalizer = compute_loss(logits, targets, box=box_loss, assign={"kind": kind})
    sums.sum().backward()
    gradients = HEAD.split_logits(logits.grad)
    assert normalizer == 0
    assert (gradients.objectness_logits > 0).all()
    assert not gradients.box_logits.any() and not gradients.class_logits.any()


@pytest.mark.parametrize("box_loss", BOX_LOSSES)
def test_extreme_logits_give_finite_gradients(box_loss):
    logits, targets = make_example()
    sums, _ = compute_loss(logits * 500, targets, box=box_loss)
    sums.sum().backward()
    assert logits.grad.isfinite().all()


def test_torchvision_box_loss_by_import_path_matches_built_in():
    logits, targets = make_example()
    expected, _ = compute_loss(logits, targets, box="ciou")
    # It divides by the height, so it is NaN for padding.
    actual, _ = compute_loss(logits, targets, box="torchvision.ops:complete_box_iou_loss")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(expected.sum(), logits)
    )


def build_step(kind, box_loss, device):
    """Return a function that computes the loss sums of a model, and that model."""
    config = load_config_with_anchors(
        f"loss.assign.kind={kind}", f"loss.box={box_loss}", "model.width=0.25"
    )
    model = build_model(config.model, 3).to(device)
    loss = build_loss(config.loss, model.head)
    grid = model.head.build_grid((128, 128), torch.device(device))
    _, targets = make_example()
    targets = Targets(*(tensor.to(device) for tensor in targets))
    images = torch.rand(2, 3, 128, 128, device=device)
    return lambda: loss(model(images), targets, grid)[0], model


@pytest.mark.parametrize(("kind", "box_loss"), ASSIGNER_AND_BOX_LOSS_PAIRS)
def test_loss_reads_no_values_on_meta_device(kind, box_loss):
    run_step, model = build_step(kind, box_loss, "meta")
    run_step().sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "box_loss"), ASSIGNER_AND_BOX_LOSS_PAIRS)
def test_model_and_loss_compile_as_one_graph(kind, box_loss):
    torch.compiler.reset()
    run_step, _ = build_step(kind, box_loss, "cpu")
    compiled_step = torch.compile(run_step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled_step(), run_step())
