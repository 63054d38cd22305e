"""The config schema. Attribute docstrings are the help text, and defaults are those of `small`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from yolo4.config.darknet_layers import find_yolo_layers, parse_layer_graph
from yolo4.config.field_types import (
    STRIDE,
    Activation,
    Anchors,
    Auto,
    AutoOnOff,
    Device,
    DropProbability,
    FlipProbability,
    Fraction,
    Freeze,
    ImportPath,
    ImportPaths,
    Layers,
    Loggers,
    NonNegativeFloat,
    OffIsNone,
    OffIsNoneLiteral,
    OffIsZero,
    OptionalPath,
    PerLevelScale,
    PositiveFloat,
    PositiveInt,
    Precision,
    Probability,
    Scales,
    Seed,
    Size,
    TimmName,
    Transforms,
    is_import_path,
    make_on_off_validator,
)

DEFER_MODEL_CHECKS = "defer model checks"  # a pydantic validation context
Resize = Literal["letterbox", "stretch"]
BoxLoss = Literal["ciou", "diou", "giou", "iou", "log_iou", "mse", "smooth_l1"] | ImportPath
NmsKind = Literal["greedy", "diou", "soft_linear", "soft_gaussian", "soft_diou"]
Scorer = Literal["hotcoco", "pycocotools"]


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


def _cross_field_validator(check: Callable[[Any], None]) -> Any:
    """Return a model validator that runs `check`, except in the DEFER_MODEL_CHECKS context.

    Such a check depends on the architecture, which pretrained weights may still replace.
    """

    def validator(section: Any, info: ValidationInfo) -> Any:
        if info.context != DEFER_MODEL_CHECKS:
            check(section)
        return section

    return model_validator(mode="after")(validator)


class DataConfig(BaseConfig):
    path: OptionalPath = None
    """The dataset's directory or config file. In a config file, the path is relative to that
    file."""
    generate: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Without data.path, train on this many synthetic images of shapes."""
    size: Size = 640
    """The model's input size (image size, resolution) in pixels."""
    resize: Resize = "letterbox"
    """letterbox preserves the aspect ratio and pads. stretch resizes to the input size."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction of images held out when the dataset has no validation split."""
    split_seed: Seed = 0
    """Seeds the validation split. It is independent of `seed`, so that runs stay comparable."""
    split_by: Literal["content", "name"] = "content"
    """What identifies an image in that split. content keeps duplicate files on the same side."""
    cache: Annotated[
        Literal["auto", "on", "off", "disk"], make_on_off_validator(on="on", off="off")
    ] = "auto"
    """Cache resized images in memory (on) or in a file (disk). auto: on, up to half of RAM."""
    cache_directory: OptionalPath = None
    """Where `cache=disk` writes, outside the dataset. By default, the user's cache directory."""
    workers: Auto | Annotated[int, Field(ge=0, le=256)] = "auto"
    """The number of data loader workers. auto: 0 when training on a CPU, up to 12 for a GPU."""

    @property
    def input_size(self) -> tuple[int, int]:
        """The input's (width, height)."""
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @model_validator(mode="after")
    def _check_cache_directory(self) -> Self:
        if self.cache_directory and self.cache != "disk":
            raise ValueError(f"data.cache_directory needs data.cache=disk, and it is {self.cache}")
        return self


class AugmentConfig(BaseConfig):
    enabled: bool = True
    """false disables all data augmentation."""
    mosaic: Probability = 1.0
    """The probability of Mosaic: four images that meet at a random point."""
    mixup: Probability = 0.0
    """The probability of MixUp: blending in a second sample. Boxes are weighted by the blend
    ratio."""
    mixup_beta: PositiveFloat = 8.0
    """The blend ratio is sampled from Beta(β, β) with this β. A larger β keeps it closer to 0.5."""
    cutmix: Probability = 0.0
    """The probability of CutMix: pasting in a rectangle of another image."""
    cutout: Probability = 0.0
    """The probability of Cutout: filling a rectangle with black."""
    erase: Probability = 0.0
    """The probability of Random Erasing: filling a rectangle with random values."""
    hide_and_seek: Probability = 0.0
    """The probability of Hide-and-Seek: filling a random half of a grid's cells with gray."""
    gridmask: Probability = 0.0
    """The probability of GridMask: a regular grid of black squares, over a quarter of the image."""
    rolling_pool: bool = True
    """Take the images to mix from the last 16 batches, so that each is decoded once. false: from
    the entire dataset."""
    closing: Annotated[Auto | Fraction, OffIsZero] = "auto"
    """Close mosaic: the final fraction of the run that has no mixing or occlusion augmentation,
    also called the no-augmentation phase. auto: 0.3, or less in a long run."""
    min_visible: Fraction = 0.25
    """Drop a box if less than this fraction of its area remains visible."""
    scale: Annotated[float, Field(ge=0, le=4), OffIsZero] = 0.35
    """Scale jitter: zoom by a random factor from 1 / (1 + scale) to 1 + scale."""
    translate: Annotated[float, Field(ge=0, le=0.5), OffIsZero] = 0.1
    """The maximum random translation, as a fraction of the input size."""
    crop: Annotated[float, Field(ge=0, le=0.45), OffIsZero] = 0.0
    """Random crop: remove up to this fraction from each edge, then resize to the input size."""
    flip: FlipProbability = 0.5
    """The probability of a horizontal flip. on: 0.5."""
    flip_vertical: FlipProbability = 0.0
    """The probability of a vertical flip. on: 0.5."""
    rotate: Annotated[float, Field(ge=0, le=180), OffIsZero] = 0.0
    """The maximum random rotation, in degrees."""
    brightness: Fraction = 0.15
    """Color jitter: multiply pixel values by a random factor within 1 ± brightness."""
    contrast: Fraction = 0.15
    """Color jitter: multiply the distance from mid-gray by a factor within 1 ± contrast."""
    saturation: Fraction = 0.2
    """Color jitter: multiply the saturation by a random factor within 1 ± saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5), OffIsZero] = 0.015
    """Color jitter: the maximum hue rotation, as a fraction of the color wheel."""
    noise: Fraction = 0.0
    """The maximum standard deviation of Gaussian noise, as a fraction of the pixel range."""
    blur: Probability = 0.0
    """The probability of Gaussian blur, with a standard deviation from 0.5 to 2 pixels."""
    albumentations: Transforms = ()
    """Albumentations transforms by name, applied to each rendered sample and its boxes."""
    transforms: ImportPaths = ()
    """Custom transforms, applied to each rendered sample and its boxes."""
    style: OptionalPath = None
    """Style transfer: a directory or file that `yolo4 stylize` wrote."""
    style_share: Probability = 0.3
    """With augment.style: the probability that a sample is stylized."""

    def disable_all(self) -> Self:
        """Return a copy with every augmentation disabled."""
        zeros = {
            key: 0.0 for key, value in self if isinstance(value, float) and key != "mixup_beta"
        }
        return self.model_copy(
            update=zeros | {"albumentations": (), "transforms": (), "style": None}
        )


class BackboneConfig(BaseConfig):
    kind: Literal["lean", "cspdarknet", "cspresnext", "tiny", "yolox", "timm"] | ImportPath = "lean"
    """A lightweight CSPDarknet, CSPDarknet53, CSPResNeXt50, YOLOv4-tiny's backbone (two pyramid
    levels), YOLOX's CSPDarknet, or a timm model."""
    csp: bool = True
    """Cross-stage partial connections: half of a stage's channels bypass its blocks."""
    miwrc: bool = False
    """Multi-input weighted residual connections: each residual sum is a learned weighting of its
    branch and up to three earlier feature maps."""
    name: TimmName = "mobilenetv4_conv_small"
    """timm: the model name."""
    pretrained: bool = False
    """timm: start from the pretrained weights, which timm downloads."""
    activation: Activation = "silu"
    """The activation function of the backbone. A timm model keeps its own."""

    @property
    def has_residuals(self) -> bool:
        return self.kind not in ("tiny", "timm")

    @model_validator(mode="after")
    def _check_keys_match_kind(self) -> Self:
        has_custom_name = self.name != BackboneConfig.model_fields["name"].default
        if self.kind != "timm" and (self.pretrained or has_custom_name):
            raise ValueError("model.backbone.name and .pretrained need model.backbone.kind=timm")
        if not self.has_residuals and (self.miwrc or not self.csp):
            raise ValueError(
                f"model.backbone.csp and .miwrc change residual stages, and {self.kind} has none"
            )
        return self


class NeckConfig(BaseConfig):
    kind: Annotated[
        Literal["pan", "none", "skip", "fpn", "sfam", "asff", "bifpn", "csp_pan"] | ImportPath,
        OffIsNoneLiteral,
    ] = "pan"
    """The feature pyramid that fuses the levels: see docs/techniques.md."""
    width: Annotated[float, Field(gt=0, le=4)] = 0.5
    """The neck's channel count, as a multiple of the backbone's at the same level."""
    convs: Annotated[int, Field(ge=1, le=15)] = 2
    """Convolutions per fusion block, alternating 1×1 and 3×3. YOLOv4 has 5. bifpn: the number of
    BiFPN layers. csp_pan: the number of bottlenecks."""
    context: Annotated[
        Literal["spp", "none", "grid_spp", "aspp", "rfb"] | ImportPath, OffIsNoneLiteral
    ] = "spp"
    """Enlarges the coarsest level's receptive field. spp is YOLOv3's, and grid_spp is SPP-Net's."""
    attention: Annotated[
        Literal["none", "se", "sam", "pooled_sam", "cbam"] | ImportPath, OffIsNoneLiteral
    ] = "none"
    """The attention block before each head. sam is YOLOv4's point-wise SAM, and pooled_sam is
    CBAM's."""
    activation: Activation = "silu"
    """The activation function of the neck and the head."""


class HeadConfig(BaseConfig):
    kind: Literal["coupled", "decoupled"] | ImportPath = "coupled"
    """The detection head: YOLO's, or YOLOX's with separate branches for classes and boxes."""
    anchors: Anchors = "auto"
    """Anchor sizes in input pixels, finest level first. auto: three per level, fitted to the
    data. none: anchor-free, with one prediction per cell."""
    center_decoding: Literal["sigmoid", "linear"] = "sigmoid"
    """A center's offset in its cell is bounded by a sigmoid, or unbounded as in YOLOX."""
    xy_scale: PerLevelScale = 2.0
    """The range of a predicted center, in grid cells. Above 1, it removes grid sensitivity."""
    size_decoding: Literal["exp", "squared"] = "exp"
    """A box's size is its anchor's size times exp(t), or times (2σ(t))²."""
    uncertainty: Annotated[Literal["none", "kl", "gaussian"], OffIsNoneLiteral] = "none"
    """Also predict each coordinate's variance, with KL loss or as in Gaussian YOLO."""

    @model_validator(mode="after")
    def _check_xy_scale_is_used(self) -> Self:
        is_default = self.xy_scale == HeadConfig.model_fields["xy_scale"].default
        if self.center_decoding == "linear" and not is_default:
            raise ValueError(
                "model.head.xy_scale needs model.head.center_decoding=sigmoid; with linear, "
                "set it to its default of 2"
            )
        return self


class ModelConfig(BaseConfig):
    width: Annotated[float, Field(gt=0, le=4)] = 1.0
    """The width multiplier, for channel counts. With timm, it scales the channels that the feature
    maps are projected to."""
    depth: Annotated[float, Field(gt=0, le=4)] = 1.0
    """The depth multiplier, for residual block counts. It does not affect tiny and timm."""
    depthwise: bool = False
    """Replace the dense 3×3 convolutions of backbone, neck and head by depthwise separable ones."""
    backbone: BackboneConfig = BackboneConfig()
    neck: NeckConfig = NeckConfig()
    head: HeadConfig = HeadConfig()
    layers: Layers = ()
    """Darknet layers that replace the backbone and the neck. Reading a .cfg sets them."""

    @property
    def level_count(self) -> int:
        if self.layers:
            return len(find_yolo_layers(parse_layer_graph(self.layers)))
        return 2 if self.backbone.kind == "tiny" else 3

    @property
    def stride(self) -> int:
        """The maximum stride. The input's width and height must be multiples of it."""
        layers = parse_layer_graph(self.layers) if self.layers else []
        return max([STRIDE, *(layer.stride for layer in layers)])

    @_cross_field_validator
    def _check_layers_are_not_overridden(self) -> None:
        if not self.layers:
            return
        for key in ("width", "depth", "depthwise", "backbone", "neck"):
            if getattr(self, key) != ModelConfig.model_fields[key].default:
                raise ValueError(f"model.{key} cannot change a model that comes from a .cfg")

    @_cross_field_validator
    def _check_head_levels(self) -> None:
        """The levels of a user's backbone are checked when the model is built."""
        level_count = self.level_count
        is_built_in = not is_import_path(self.backbone.kind)
        for key in ("anchors", "xy_scale"):
            value = getattr(self.head, key)
            if isinstance(value, tuple) and len(value) != level_count and is_built_in:
                source = "model.layers" if self.layers else f"the {self.backbone.kind} backbone"
                raise ValueError(
                    f"model.head.{key} has {len(value)} levels, and {source} has {level_count}"
                )
        if isinstance(self.head.anchors, tuple) and len(set(map(len, self.head.anchors))) > 1:
            raise ValueError("model.head.anchors needs the same number of anchors at each level")


class AssignConfig(BaseConfig):
    kind: Literal["dynamic", "best_anchor", "iou_threshold", "size_ratio"] | ImportPath = "dynamic"
    """The label assigner, which selects each object's positive samples: see docs/training.md."""
    top_k: PositiveInt = 10
    """dynamic: the maximum number of positive samples per object."""
    iou_threshold: Fraction = 0.213
    """iou_threshold: other anchors whose shape has this IoU with the object are also positive."""
    ignore_iou: Fraction = 0.7
    """best_anchor, iou_threshold: the ignore threshold. A prediction with a higher IoU with any
    object is not a negative sample."""
    max_ratio: Annotated[float, Field(gt=1)] = 4.0
    """size_ratio: anchors within this factor of the object's width and height are positive."""


class LossConfig(BaseConfig):
    box: BoxLoss = "ciou"
    """The box regression loss: 1 − CIoU, DIoU, GIoU or IoU; −ln IoU; or a distance in cell offsets
    and log sizes."""
    box_weight: NonNegativeFloat = 6.0
    """The weight of the box loss."""
    objectness_weight: NonNegativeFloat = 1.0
    """The weight of the objectness loss."""
    class_weight: NonNegativeFloat = 0.4
    """The weight of the classification loss."""
    objectness_target: Literal["iou", "one"] = "iou"
    """The objectness target of a positive sample: the IoU of its predicted box, or 1."""
    uncertainty_weight: NonNegativeFloat = 0.5
    """The weight of the likelihood term that model.head.uncertainty adds to the box loss."""
    per: Literal["assigned", "image"] = "assigned"
    """Loss normalization: by the number of positive samples, or as in Darknet by that of images."""
    focal: Annotated[float, Field(ge=0, le=5), make_on_off_validator(on=2, off=0)] = 0.0
    """The gamma (γ) of the focal loss, for objectness and classes. on: 2."""
    focal_alpha: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """focal: the weight α of positive samples. Negative samples have 1 − α."""
    ohem: Annotated[float, Field(ge=0), make_on_off_validator(on=3, off=0)] = 0.0
    """Online hard example mining: the number of hard negatives kept per positive sample. on: 3."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1), make_on_off_validator(on=0.1, off=0)] = 0.0
    """The label smoothing ε: class targets become y · (1 − ε) + ε / 2. on: 0.1."""
    teacher: OptionalPath = None
    """Knowledge distillation: a trained model whose boxes and scores are additional targets."""
    teacher_weight: NonNegativeFloat = 0.5
    """With loss.teacher: the weight of the distillation loss."""
    assign: AssignConfig = AssignConfig()


class RegularizationConfig(BaseConfig):
    dropout: DropProbability = 0.0
    """The dropout probability of the head's inputs. on: 0.1."""
    dropconnect: DropProbability = 0.0
    """The DropConnect probability of non-output convolution weights, sampled per batch. on: 0.1."""
    dropblock: DropProbability = 0.0
    """The DropBlock probability of the backbone's and neck's outputs. It ramps up to this value.
    on: 0.1."""
    block_size: Annotated[int, Field(ge=1, le=15)] = 3
    """dropblock: the side of a block, in grid cells."""
    droppath: DropProbability = 0.0
    """Stochastic depth: the probability that a sample skips the last residual branch. It is lower
    for earlier branches. on: 0.1."""


class TrainConfig(BaseConfig):
    weights: OptionalPath = None
    """Pretrained weights for fine-tuning (transfer learning). --weights sets it."""
    weights_cfg: OptionalPath = None
    """The .cfg file of Darknet weights. --cfg sets it."""
    weights_names: OptionalPath = None
    """The .names file of Darknet weights. --names sets it."""
    freeze: Freeze = "auto"
    """Freeze the backbone, or this many convolutions. auto: pretrained ones finer than stride 8."""
    epochs: Auto | PositiveInt = "auto"
    """The number of epochs. auto: as many as fit in train.minutes; without it, 100, and at least
    1,000 steps."""
    minutes: Annotated[PositiveFloat | None, OffIsNone] = None
    """A wall-clock time limit for the entire command. The schedule is scaled to it."""
    batch: Annotated[int, Field(ge=1, le=4096)] = 8
    """The batch size of one forward pass, summed over all devices."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of batches averaged for one optimizer step."""
    cmbn: bool = False
    """Cross mini-batch normalization: normalize each accumulated batch by the statistics of the
    batches so far in its optimizer step."""
    sync_bn: bool = False
    """Synchronized batch normalization (SyncBN): use the statistics of the batch on all devices."""
    random_shapes: Annotated[float, Field(ge=0, le=1), make_on_off_validator(on=0.4, off=0)] = 0.0
    """Multi-scale training: every 10 steps, scale the input size by a factor from 1 / (1 + value)
    to 1 + value. on: 0.4."""
    start_size: Annotated[
        Auto | Annotated[float, Field(ge=0.25, le=1)], make_on_off_validator(on=0.4, off=1)
    ] = "auto"
    """Progressive resizing: the initial input size, as a fraction of data.size. auto: 0.4, or more
    for small objects, on a CPU with train.minutes; otherwise 1."""
    dynamic_batch: bool = False
    """With train.random_shapes: train.batch applies to the largest input size, and smaller sizes
    get larger batches."""
    adversarial: Annotated[float, Field(ge=0, le=0.5), make_on_off_validator(on=0.01, off=0)] = 0.0
    """Self-adversarial training: the size of the pixel perturbation at the end of the run. on:
    0.01."""
    optimizer: Literal["muon", "adamw", "sgd"] | ImportPath = "muon"
    """The optimizer. muon: orthogonalized updates for non-output convolution weights, and AdamW for
    the other parameters."""
    lr: Auto | PositiveFloat = "auto"
    """The peak learning rate. auto: muon 0.007, adamw 0.002, sgd 0.01; × 0.3 when fine-tuning."""
    backbone_lr: PositiveFloat = 1.0
    """The backbone's learning rate multiplier, such as 0.1. It is not a learning rate."""
    adamw_lr: Auto | PositiveFloat = "auto"
    """muon: the learning rate multiplier of batch norm, biases and output layers. auto: 3, or 1
    when fine-tuning."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.85
    """The momentum of SGD and Muon, and AdamW's beta1."""
    weight_decay: Auto | NonNegativeFloat = "auto"
    """The weight decay of non-output convolution weights. auto: min(1, 20 / √step) for muon, 0.05
    for adamw, 0.0005 for sgd."""
    clip: NonNegativeFloat = 10.0
    """Gradient clipping: the maximum gradient norm. 0 disables it."""
    schedule: Literal["linear", "cosine", "step"] = "linear"
    """The learning rate schedule. step: × 0.1 from 80% of the run, and × 0.01 from 90%."""
    warmup: Annotated[float, Field(ge=0, le=0.5), OffIsZero] = 0.05
    """The learning rate warmup, as a fraction of the run."""
    ema: Fraction = 0.05
    """The EMA horizon (exponential moving average) of the saved weights, as a fraction of the steps
    so far. It is not a decay."""
    precision: Precision = "auto"
    """Mixed precision (AMP). auto: bf16 where the hardware supports it; otherwise fp16 on a GPU and
    fp32 on a CPU."""
    cuda_graphs: AutoOnOff = "auto"
    """Replay each step from CUDA graphs. auto: if a probe verifies it, and it saves time."""
    kernels: AutoOnOff = "auto"
    """Use Triton kernels for batch norm and rendering on a GPU. auto: by the same probe."""
    compile: AutoOnOff = "auto"
    """Use torch.compile. auto: by the same probe."""
    validation_share: Annotated[float, Field(ge=0, le=1), OffIsZero] = 0.05
    """Validate after an epoch while validation takes less than this fraction of the time. The final
    validation always runs, and early stopping validates after every epoch."""
    early_stopping: Annotated[int, Field(ge=0), make_on_off_validator(on=10, off=0)] = 0
    """Early stopping: stop after this many validations without a higher AP. 0 disables it. on:
    10."""
    loggers: Loggers = ("tensorboard",)
    """Experiment trackers that receive the metrics, in addition to metrics.jsonl."""


class NmsConfig(BaseConfig):
    kind: NmsKind = "greedy"
    """Non-maximum suppression: drop boxes by IoU or DIoU, or decay their scores (Soft-NMS). See
    docs/techniques.md."""
    iou: Fraction = 0.6
    """The IoU threshold above which a higher-scoring box of the same class suppresses a box."""
    sigma: PositiveFloat = 0.5
    """soft_gaussian and soft_diou, instead of nms.iou: scores decay by exp(−IoU² / sigma)."""
    voting: bool = False
    """Box voting: average each kept box with its neighbors, weighted by inverse variance or else by
    score."""
    score: Auto | Fraction = "auto"
    """The confidence threshold. auto: 0.25 for prediction, 0.001 for evaluation."""
    max_detections: Annotated[int, Field(ge=1, le=10_000)] = 300
    """The maximum number of detections per image."""

    @property
    def is_plain_greedy(self) -> bool:
        return self.kind == "greedy" and not self.voting


class InferenceConfig(BaseConfig):
    batch: Annotated[int, Field(ge=1, le=4096)] = 8
    """The batch size of validation, evaluation and prediction."""
    precision: Precision = "auto"
    """The floating-point precision. auto: fp32 on a CPU, fp16 on a GPU."""
    cuda_graphs: AutoOnOff = "auto"
    """Replay frequent input shapes from CUDA graphs. auto: once a probe has verified them."""
    flip: bool = False
    """Test-time augmentation (TTA): also detect in the horizontally flipped image."""
    scales: Scales = (1.0,)
    """Test-time augmentation (TTA): detect at these multiples of the input size."""
    tile: Annotated[int, Field(ge=0), OffIsZero] = 0
    """Tiled (sliced) inference for very large images: also detect in square tiles with this side,
    in image pixels."""
    tile_overlap: Annotated[float, Field(ge=0.05, le=0.5)] = 0.25
    """The overlap of adjacent tiles, as a fraction of the tile size."""
    scorer: Scorer = "hotcoco"
    """The library that computes the COCO metrics. Both give the same values."""

    @model_validator(mode="after")
    def _check_tile_size(self) -> Self:
        if 0 < self.tile < 2 * STRIDE:
            raise ValueError(f"inference.tile is {self.tile}; expected 0, or {2 * STRIDE} or more")
        return self


class Config(BaseConfig):
    seed: Seed = 0
    """The random seed of weight initialization, image order and augmentation."""
    device: Device = "auto"
    """auto: the first GPU if there is one. A list runs distributed training on all of them."""
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    drop: RegularizationConfig = RegularizationConfig()
    train: TrainConfig = TrainConfig()
    nms: NmsConfig = NmsConfig()
    inference: InferenceConfig = InferenceConfig()

    @_cross_field_validator
    def _check_size_is_multiple_of_stride(self) -> None:
        if any(side % self.model.stride for side in self.data.input_size):
            raise ValueError(f"this model needs a data.size in multiples of {self.model.stride}")

    @_cross_field_validator
    def _check_option_requirements(self) -> None:
        train, model = self.train, self.model
        if (train.weights_cfg or train.weights_names) and not train.weights:
            raise ValueError("--cfg and --names describe --weights, which is not given")
        if train.freeze not in ("auto", 0) and not (train.weights or model.backbone.pretrained):
            raise ValueError("train.freeze needs trained weights to freeze: give --weights")
        if train.cmbn and train.accumulate == 1:
            raise ValueError(
                "train.cmbn pools accumulated batches, so it needs train.accumulate of 2 or more"
            )
        if train.cmbn and train.sync_bn:
            raise ValueError("train.cmbn and train.sync_bn both replace batch norm, so choose one")
        if train.dynamic_batch and not train.random_shapes:
            raise ValueError(
                "train.dynamic_batch follows the input size, so it needs train.random_shapes"
            )
        has_variable_size = train.random_shapes or train.start_size not in ("auto", 1)
        if has_variable_size and model.stride != STRIDE:
            raise ValueError(
                f"train.random_shapes and train.start_size step by {STRIDE} pixels, "
                f"and this model needs multiples of {model.stride}"
            )
        if self.drop.droppath and (model.layers or not model.backbone.has_residuals):
            raise ValueError(
                "drop.droppath skips residual branches, "
                "so it needs the lean, cspdarknet or cspresnext backbone"
            )
