import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.helpers import load_config_with_anchors
from yolo4 import UserError
from yolo4.models.factory import build_model
from yolo4.serialization.bundle import ModelBundle
from yolo4.serialization.load import load_torch_model
from yolo4.serialization.safetensors_io import load_weights, save_weights


@pytest.fixture
def model():
    config = load_config_with_anchors("model.width=0.25", "data.size=96x64", "data.path=/private")
    network = build_model(config.model, 2).to(memory_format=torch.channels_last).eval()
    return ModelBundle(network, config, ["猫", "no"], [7, "x"])


@pytest.fixture
def weights_path(model, tmp_path):
    save_weights(model, tmp_path / "last.safetensors")
    return tmp_path / "last.safetensors"


def test_weights_store_the_model_config_but_no_paths(model, weights_path):
    loaded = load_torch_model(weights_path.parent)
    assert (loaded.classes, loaded.category_ids) == (model.classes, model.category_ids)
    assert (loaded.config.model, loaded.config.data.input_size) == (model.config.model, (96, 64))
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(loaded.network(images), model.network(images))
    assert b"private" not in weights_path.read_bytes()


def test_tied_tensors_are_stored_under_each_name(model, tmp_path):
    first_layer, second_layer, _ = model.network.head.get_output_layers()
    first_layer.bias.data.normal_()
    second_layer.bias = first_layer.bias
    save_weights(model, tmp_path / "tied.safetensors")
    loaded = load_weights(tmp_path / "tied.safetensors")
    torch.testing.assert_close(loaded.network.state_dict(), model.network.state_dict())


@pytest.mark.parametrize(
    ("edit_metadata", "message"),
    [
        (lambda metadata: None, "not written by yolo4"),
        (lambda metadata: metadata | {"yolo4_format": "99"}, "format 99.*Upgrade"),
        (lambda metadata: metadata | {"classes": '["one"]'}, "do not match"),
    ],
)
def test_missing_newer_or_inconsistent_metadata_is_rejected(weights_path, edit_metadata, message):
    edited_path = weights_path.with_stem("edited")
    with safe_open(weights_path, "pt") as file:
        save_file(load_file(weights_path), edited_path, edit_metadata(file.metadata()))
    with pytest.raises(UserError, match=message):
        load_weights(edited_path)


def test_truncated_file_is_rejected(weights_path):
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"last\.safetensors: corrupt"):
        load_weights(weights_path)
