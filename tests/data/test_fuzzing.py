"""Every parser returns a result or raises a UserError for any mutation of a valid input."""

import re
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import yolo4
from tests.data.helpers import write_coco, write_voc, write_yolo
from tests.helpers import STUDY_YAML, write_text
from yolo4.config.loading import load_config
from yolo4.data.load import load_dataset
from yolo4.studies.search_space import read_search_space
from yolo4.studies.study import read_study

CFG = """[net]\nwidth=64\nheight=64\nchannels=3
[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3
stride=2\npad=1\nactivation=leaky
[maxpool]\nsize=2\nstride=2\n[route]\nlayers=-1\ngroups=2\ngroup_id=1
[shortcut]\nfrom=-1\n[upsample]\nstride=2\n[convolutional]\nfilters=6\nsize=1\nactivation=linear
[yolo]\nmask=0\nanchors=8,8\nclasses=1\nnum=1\n"""
MALFORMED_TOKENS = [
    *("", " ", "\n", "\0", "-1", "0", "1e999", "nan", "-inf", "9" * 5000, "1e308", "0.5", "²", "é"),
    *("[", "]", "{", "}", "[]", "{}", "[[1]]", "{a: b}", ":", ",", "=", '"', "'", "<", "&a", "*a"),
    *("null", "true", "..", "/", "~", "~nobody", "a" * 300, "\\", '"\\0"', "<a/>"),
]
mutation_lists = st.lists(
    st.tuples(st.integers(0, 999), st.sampled_from(MALFORMED_TOKENS) | st.text(max_size=3)),
    min_size=1,
    max_size=3,
)
fuzz_settings = settings(
    max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def mutate_text(text, mutations):
    tokens = re.findall(r"[\w./]+|.", text, re.DOTALL)
    token_indices = [index for index, token in enumerate(tokens) if token != " "]
    for position, replacement in mutations:
        tokens[token_indices[position % len(token_indices)]] = replacement
    return "".join(tokens)


@cache  # all examples of a test share its tmp_path
def write_valid_dataset(write, root, name):
    """Write a data set into `root`, and return the text of its file `name`."""
    write(root, [[(0, 1, 1, 9, 9), (1, 5, 5, 20, 20)]])
    return (root / name).read_text()


@cache
def check_valid_config_loads(read, path, text):
    assert read(write_text(path, text))


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_yolo, "train/labels/0.txt"),
        (write_yolo, "data.yaml"),
        (write_voc, "Annotations/0.xml"),
        (write_coco, "annotations/instances_train2017.json"),
    ],
)
@fuzz_settings
@given(mutations=mutation_lists)
def test_mutated_labels_give_valid_boxes_or_a_user_error(write, name, tmp_path, mutations):
    valid_text = write_valid_dataset(write, tmp_path, name)
    write_text(tmp_path / name, mutate_text(valid_text, mutations))
    with suppress(yolo4.UserError):
        for split in load_dataset(tmp_path).splits.values():
            assert (split.boxes[:, 2:] > split.boxes[:, :2]).all()
            assert (split.boxes >= 0).all()


@pytest.mark.parametrize(
    ("read", "name", "text"),
    [
        (load_config, "a.cfg", CFG),
        (load_config, "a.yaml", "extends: small\ndata: {path: a, size: 64x96}\ntrain:\n  lr: 1e-3"),
        (lambda path: read_study(path, "."), "a.yaml", STUDY_YAML + "rows: [[], {on: [idle]}]"),
        (
            lambda path: [*read_search_space(path, ".").iterate_boundary_configs()],
            "a.yaml",
            "ranges: {train.lr: {low: 1, high: 2}}",
        ),
    ],
    ids=["cfg", "config", "study", "search"],
)
@fuzz_settings
@given(mutations=mutation_lists)
def test_mutated_configs_load_or_raise_a_user_error(read, name, text, tmp_path, mutations):
    check_valid_config_loads(read, tmp_path / name, text)
    with suppress(yolo4.UserError):
        read(write_text(tmp_path / name, mutate_text(text, mutations)))


@fuzz_settings
@given(
    option=st.sampled_from(yolo4.options()),
    parts=st.lists(st.sampled_from(MALFORMED_TOKENS), max_size=3),
)
def test_invalid_override_error_names_its_key(option, parts):
    try:
        load_config("small", [f"{option.key}={''.join(parts)}"])
    except yolo4.UserError as error:
        # Messages may omit the section, and call train.weights_cfg by its flag, --cfg.
        assert option.key.rpartition(".")[2].removeprefix("weights_") in str(error)
