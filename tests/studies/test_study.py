import pytest

from tests.helpers import build_random_model, write_text
from yolo4.config.loading import dump_config, load_config
from yolo4.serialization.safetensors_io import load_weights, save_weights
from yolo4.studies.designs import Variant
from yolo4.studies.study import list_study_names, read_study

VARIANT_COUNTS = {
    "box-losses": 7,
    "freebies": 12,
    "quick": 5,
    "specials": 8,
    "table4": 17,
    "table5": 5,
}


@pytest.mark.parametrize("name", list_study_names())
def test_builtin_studies_have_valid_and_distinct_configs(name, synthetic_dataset):
    study = read_study(name, synthetic_dataset)
    configs = [study.build_config(variant).model_dump_json() for variant in study.design.variants]
    assert len(set(configs)) == len(configs) == VARIANT_COUNTS[name]


def test_training_length_override_replaces_that_of_the_file(synthetic_dataset):
    study = read_study("box-losses", synthetic_dataset, ["train.minutes=2", "seed=7", "seeds=2"])
    train = study.build_config(Variant()).train
    assert (train.epochs, train.minutes, study.seeds) == ("auto", 2, [7, 8])


def test_dumped_config_keeps_a_factor_that_overrides_the_weights(synthetic_dataset, tmp_path):
    weights_path = tmp_path / "w.safetensors"
    save_weights(build_random_model("model.neck.context=none"), weights_path)
    text = "set: {train.weights: w.safetensors}\nfactors: {a: {model.neck.context: spp}}"
    study = read_study(write_text(tmp_path / "study.yaml", text), synthetic_dataset)
    expected = study.build_config(Variant(["a"]))
    best_path = write_text(tmp_path / "best.yaml", dump_config(expected, changes_only=True))
    assert load_config(best_path, (), load_weights(weights_path).config) == expected
