import pytest

from tests.helpers import train_small_model
from yolo4.training import trainer, validation


@pytest.fixture(autouse=True)
def _skip_plotting_curves(monkeypatch):
    """It would take a quarter of a short run. Module and session fixtures still plot them."""
    monkeypatch.setattr(trainer, "save_curves", lambda _history, path: path.touch())


@pytest.fixture(scope="session")
def baseline_run(synthetic_dataset, tmp_path_factory):
    """A finished run of 10 steps with FAST_OVERRIDES. Tests must not change it."""
    return train_small_model(synthetic_dataset, tmp_path_factory.mktemp("baseline"))


@pytest.fixture
def set_validation_scores(monkeypatch):
    """Return a function that sets the APs of the next validations, and returns their widths."""
    evaluate_split = validation.evaluate_split

    def set_scores(*scores):
        remaining_scores = list(scores)
        input_widths = []

        def evaluate_with_score(model, *arguments):
            input_widths.append(model.config.data.input_size[0])
            result = evaluate_split(model, *arguments)
            return result._replace(metrics=result.metrics | {"AP": remaining_scores.pop(0)})

        monkeypatch.setattr(validation, "evaluate_split", evaluate_with_score)
        return input_widths

    return set_scores
