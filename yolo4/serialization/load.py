"""Loads a model from any supported file or run directory. No code in a file is ever run."""

from pathlib import Path

from yolo4.config.loading import PRETRAINED_WEIGHTS
from yolo4.config.schema import Config
from yolo4.data.downloads import format_download_hint
from yolo4.errors import UserError
from yolo4.file_io import StrPath
from yolo4.serialization.bundle import ExportedModel, ModelBundle
from yolo4.serialization.darknet import load_darknet, parse_partial_layer_count
from yolo4.serialization.onnx_import import load_onnx, load_onnx_weights
from yolo4.serialization.pretrained import fetch_pretrained_weights
from yolo4.serialization.safetensors_io import BEST_WEIGHTS_FILE, LAST_WEIGHTS_FILE, load_weights
from yolo4.serialization.yolox import load_yolox

SUPPORTED_SOURCES = "a run directory, or a .safetensors, .onnx, Darknet .weights or YOLOX .pth file"
PICKLE_SUFFIXES = (".pt", ".pt2", ".pkl", ".pickle", ".ckpt", ".torchscript")
DARKNET_SUFFIXES = (".weights", ".backup")


def load_inference_model(
    source: StrPath,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    trust_code: bool = False,
) -> ModelBundle | ExportedModel:
    """Return a model for a backend to run. An ONNX file is not converted to PyTorch.

    The arguments and errors are those of `load_torch_model`.
    """
    path = _resolve_model_path(source)
    if path.suffix.lower() == ".onnx" and not (cfg or names):
        return load_onnx(path)
    return load_torch_model(path, cfg, names, trust_code=trust_code)


def load_torch_model(
    source: StrPath,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    training: Config | None = None,
    trust_code: bool = False,
) -> ModelBundle:
    """Return a PyTorch model, on the CPU and in evaluation mode.

    Args:
        source: A run directory; a .safetensors, .onnx, Darknet or YOLOX file; or a key of
            PRETRAINED_WEIGHTS.
        cfg: The .cfg file of Darknet weights.
        names: The .names file of Darknet or YOLOX weights.
        training: The config of a run to fine-tune. With it, Darknet weights may be partial, and
            need no .cfg file.
        trust_code: Allow the import of external components that the file's config names.

    Raises:
        UserError: If the file is missing, corrupt or unsupported, or names untrusted code.
    """
    path = _resolve_model_path(source)
    suffix = path.suffix.lower()
    is_partial = bool(parse_partial_layer_count(path))
    if is_partial and not training:
        raise UserError(f"{path} holds only a network's first layers. Use it with train --weights.")
    if suffix in PICKLE_SUFFIXES:
        raise UserError(
            f"{path}: loading a {suffix} file can run code inside it. Give {SUPPORTED_SOURCES}."
        )
    names_path = Path(names).expanduser() if names else None
    if suffix == ".pth" and not cfg:
        return load_yolox(path, names_path)
    if suffix in DARKNET_SUFFIXES or is_partial:
        cfg_path = Path(cfg).expanduser() if cfg else None
        return load_darknet(path, cfg_path, names_path, training)
    if cfg or names:
        raise UserError(f"{path} is not a Darknet .weights file, so it takes no --cfg or --names.")
    if suffix == ".onnx":
        return load_onnx_weights(path, trust_code)
    return load_weights(path, trust_code)


def _resolve_model_path(source: StrPath) -> Path:
    """Return the model's file. For a run directory, that is its best weights, or else its last."""
    if str(source) in PRETRAINED_WEIGHTS:
        return fetch_pretrained_weights(str(source))
    path = Path(source).expanduser()
    if path.is_dir():
        path /= BEST_WEIGHTS_FILE if (path / BEST_WEIGHTS_FILE).exists() else LAST_WEIGHTS_FILE
    if not path.is_file():
        hint = format_download_hint(path) or f"A model is {SUPPORTED_SOURCES}."
        raise UserError(f"{path}: no such file. {hint}")
    return path
