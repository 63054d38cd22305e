"""One exporter for each value of `export --format`. Importing this module imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from yolo4.errors import UserError
from yolo4.exporters.base import Exporter

if TYPE_CHECKING:
    from torch import Tensor

    from yolo4.exporters.options import ExportOptions
    from yolo4.serialization.bundle import ExportedModel, ModelBundle


class SafetensorsExporter(Exporter):
    suffixes = (".safetensors",)
    precisions = ("fp32", "fp16")

    def write(
        self,
        model: ModelBundle,
        paths: list[Path],
        options: ExportOptions,
        calibration_batches: list[Tensor],
    ) -> None:
        from yolo4.serialization.safetensors_io import save_weights

        save_weights(model, paths[0], half=options.precision == "fp16")

    def read(self, paths: list[Path], source: ModelBundle) -> ModelBundle:
        from yolo4.serialization.safetensors_io import load_weights

        return load_weights(paths[0], trust_code=source.config)


class OnnxExporter(Exporter):
    suffixes = (".onnx",)
    precisions = ("fp32", "fp16", "int8")
    can_embed_nms = True

    def prepare_model(self, model: ModelBundle, options: ExportOptions) -> ModelBundle:
        if options.nms and not model.config.nms.is_plain_greedy:
            raise UserError("ONNX has greedy NMS only. Add nms.kind=greedy nms.voting=off.")
        return model

    def write(
        self,
        model: ModelBundle,
        paths: list[Path],
        options: ExportOptions,
        calibration_batches: list[Tensor],
    ) -> None:
        from yolo4.exporters.onnx_export import write_onnx

        write_onnx(model, paths[0], options, calibration_batches)

    def read(self, paths: list[Path], source: ModelBundle) -> ExportedModel:
        from yolo4.serialization.onnx_import import load_onnx

        return load_onnx(paths[0])


class TorchExportExporter(Exporter):
    suffixes = (".pt2",)

    def write(
        self,
        model: ModelBundle,
        paths: list[Path],
        options: ExportOptions,
        calibration_batches: list[Tensor],
    ) -> None:
        from yolo4.exporters.torch_export import write_pt2

        write_pt2(model, paths[0])

    def read(self, paths: list[Path], source: ModelBundle) -> ExportedModel:
        from yolo4.serialization.bundle import ExportedModel

        contents = {".pt2": paths[0].read_bytes()}
        return ExportedModel("pt2", contents, source.config, source.classes, source.category_ids)


class DarknetExporter(Exporter):
    suffixes = (".weights", ".cfg", ".names")

    def check_keys(self, keys: Sequence[str]) -> None:
        if nms_keys := [key for key in keys if key.startswith("nms.")]:
            raise UserError(
                f"{', '.join(nms_keys)} cannot be set for --format darknet: "
                "the program that runs the files applies its own NMS settings."
            )

    def prepare_model(self, model: ModelBundle, options: ExportOptions) -> ModelBundle:
        from yolo4.config.schema import NmsConfig
        from yolo4.log import log_warning
        from yolo4.serialization.names_file import make_single_line_names

        if model.config.nms != NmsConfig():
            log_warning("Darknet files do not store the model's nms settings.")
        return model._replace(classes=make_single_line_names(model.classes))

    def write(
        self,
        model: ModelBundle,
        paths: list[Path],
        options: ExportOptions,
        calibration_batches: list[Tensor],
    ) -> None:
        from yolo4.serialization.darknet import save_darknet

        save_darknet(model, *paths)

    def read(self, paths: list[Path], source: ModelBundle) -> ModelBundle:
        from yolo4.serialization.darknet import load_darknet

        weights_path, cfg_path, names_path = paths
        return load_darknet(weights_path, cfg_path, names_path)


EXPORTERS: dict[str, Exporter] = {
    "safetensors": SafetensorsExporter(),
    "onnx": OnnxExporter(),
    "pt2": TorchExportExporter(),
    "darknet": DarknetExporter(),
}
