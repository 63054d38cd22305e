import pytest

import yolo4
from tests.helpers import STUDY_YAML, write_text


@pytest.fixture(scope="package")
def study_file(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("study") / "study.yaml", STUDY_YAML)


@pytest.fixture(scope="package")
def ablation(study_file, synthetic_dataset):
    """The result of an uninterrupted local run of `study_file`."""
    return yolo4.ablate(study_file, synthetic_dataset, out=study_file.with_name("out"), parallel=1)
