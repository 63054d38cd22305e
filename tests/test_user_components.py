"""Users' own components, from the example package of docs/extending.md."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import yolo4
from tests.helpers import FAST_OVERRIDES, run_command, train_small_model, write_text
from yolo4.serialization.checkpoint import CHECKPOINT_FILE

EXAMPLE_PACKAGE = Path(__file__).parents[1] / "docs/example_package"
COMPONENTS = [
    "model.backbone.kind=my_package.networks:PlainBackbone",
    "model.backbone.activation=my_package.blocks:QuickGELU",
    "model.neck.kind=my_package.networks:AdditiveFPN",
    "model.neck.context=my_package.blocks:DilatedContext",
    "model.neck.attention=my_package.blocks:Gain",
    "model.head.kind=my_package.networks:AnchorFreeHead",
    "loss.box=my_package.losses:compute_wasserstein_loss",
    "loss.assign.kind=my_package.losses:assign_center_cells",
    "train.optimizer=torch.optim:RAdam",
    "augment.transforms=my_package.transforms:invert_colors",
]
pytestmark = pytest.mark.xdist_group("user_components")


@pytest.fixture(scope="module", autouse=True)
def _install_example_package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE_PACKAGE, directory / "source")
    site = directory / "site"
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def baseline_run(synthetic_dataset, tmp_path_factory):
    return train_small_model(synthetic_dataset, tmp_path_factory.mktemp("baseline"))


@pytest.fixture(scope="module")
def custom_run(synthetic_dataset, tmp_path_factory):
    return train_small_model(synthetic_dataset, tmp_path_factory.mktemp("custom"), *COMPONENTS)


def have_equal_weights(first_directory, second_directory):
    first, second = (
        load_file(Path(directory, "last.safetensors"))
        for directory in (first_directory, second_directory)
    )
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("component", COMPONENTS)
def test_component_changes_weights_and_reloads(synthetic_dataset, baseline_run, component):
    run = train_small_model(synthetic_dataset, "run", component)
    assert not have_equal_weights(run, baseline_run)
    metrics = yolo4.evaluate(run.folder / "last.safetensors", synthetic_dataset, trust_code=True)
    assert metrics["AR100"] == run.metrics["AR100"]


@pytest.mark.slow
def test_anchor_free_head_learns_demo_dataset():
    overrides = ["device=cpu", "model.head.kind=my_package.networks:AnchorFreeHead"]
    overrides.append("train.epochs=4")
    assert yolo4.train("demo", overrides=overrides).metrics["AP50"] > 0.8


def test_interrupted_run_resumes_to_identical_weights(synthetic_dataset):
    class Interrupter(yolo4.Callback):
        def on_step_end(self, state):
            if state.step == 15:
                raise InterruptedError

    overrides = [*FAST_OVERRIDES, *COMPONENTS, "train.epochs=4"]
    yolo4.train("small", synthetic_dataset, out="complete", overrides=overrides)
    with pytest.raises(InterruptedError):
        yolo4.train(
            "small", synthetic_dataset, out="run", overrides=overrides, callbacks=[Interrupter()]
        )
    assert Path("run", CHECKPOINT_FILE).exists()
    assert have_equal_weights(yolo4.train(resume="run", trust_code=True), "complete")


def test_finetuning_loads_every_layer(synthetic_dataset, custom_run, capsys):
    overrides = ["device=cpu", "train.epochs=1", f"loss.teacher={custom_run.folder}"]
    yolo4.train(
        "small", synthetic_dataset, weights=custom_run, overrides=overrides, trust_code=True
    )
    output = capsys.readouterr().out
    assert "Loaded" in output and "New layers" not in output


@pytest.mark.slow
def test_onnx_export_runs_without_package_or_trust(synthetic_dataset, custom_run, monkeypatch):
    result = run_command(
        "export", custom_run.folder, "--format", "onnx", "--out", "model.onnx", "--trust-code"
    )
    assert result.returncode == 0, result.stderr
    expected = yolo4.evaluate(custom_run, synthetic_dataset, trust_code=True)
    with pytest.raises(yolo4.UserError, match="--trust-code"):
        yolo4.export("model.onnx", "safetensors")
    yolo4.export("model.onnx", "safetensors", trust_code=True)

    monkeypatch.setenv("PYTHONPATH", str(Path(yolo4.__file__).parents[1]))
    result = run_command("eval", "model.onnx", "--data", synthetic_dataset, "--out", "eval")
    assert result.returncode == 0, result.stderr
    actual = json.loads(Path("eval/metrics.json").read_text())
    assert actual["AP50"] == pytest.approx(expected["AP50"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ray", [None, "local"])
def test_example_study_ablates_block_and_box_loss(synthetic_dataset, ray):
    overrides = [*FAST_OVERRIDES, "train.epochs=10", "seeds=2"]
    study = EXAMPLE_PACKAGE / "study.yaml"
    result = yolo4.ablate(study, synthetic_dataset, overrides=overrides, ray=ray)
    assert {effect.name for effect in result.effects} == {"gain", "wasserstein"}
    weights = {path.read_bytes() for path in result.folder.rglob("last.safetensors")}
    assert len(weights) == 6


@pytest.mark.parametrize(
    "load_run",
    [
        lambda run, data: yolo4.load(run),
        lambda run, data: yolo4.predict(run, data / "val/images"),
        lambda run, data: yolo4.evaluate(run, data),
        lambda run, data: yolo4.export(run, "onnx"),
        lambda run, data: yolo4.train(resume=run),
        lambda run, data: yolo4.train("small", data, weights=run),
        lambda run, data: yolo4.train("small", data, overrides={"loss.teacher": run}),
        lambda run, data: yolo4.ablate("quick", data, overrides={"train.weights": run}),
        lambda run, data: yolo4.ablate("quick", data, overrides={"loss.teacher": run}),
        lambda run, data: yolo4.tune("small", data, overrides={"train.weights": run}),
        lambda run, data: yolo4.tune("small", data, overrides={"loss.teacher": run}),
        lambda run, data: yolo4.doctor(overrides={"loss.teacher": run}),
    ],
)
def test_untrusted_run_imports_nothing(synthetic_dataset, custom_run, load_run):
    write_text(Path("untrusted_module.py"), "open('imported', 'w').close()")
    run = Path(shutil.copytree(custom_run, "run"))
    old_name, new_name = "my_package.blocks:Gain", "untrusted_module:Gain"
    write_text(run / "config.yaml", (run / "config.yaml").read_text().replace(old_name, new_name))
    for path in run.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        metadata["config"] = metadata["config"].replace(old_name, new_name)
        save_file({name: x.clone() for name, x in load_file(path).items()}, path, metadata)
    with pytest.raises(yolo4.UserError, match=f"model.neck.attention={new_name}.*--trust-code"):
        load_run(run, synthetic_dataset)
    assert not Path("imported").exists()


BROKEN_MODULE = """
import torch
from yolo4.models import CoupledHead, Backbone

class WrongArguments(torch.nn.Module):
    def __init__(self): ...

class FailingForward(torch.nn.Identity):
    def forward(self, x):
        return 1 / 0

class CoarseBackbone(Backbone):
    strides = (16, 32, 64)
    def __init__(self, spec): super().__init__()

class MissingPriors(CoupledHead):
    def forward(self, feature_maps):
        outputs = super().forward(feature_maps)
        return outputs._replace(box_logits=outputs.box_logits[:, 1:])

def compute_mean(predicted, target):
    return (predicted - target).mean()
"""


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.neck.attention=missing_module:Gain", "No module named 'missing_module'"),
        ("model.neck.attention=broken:Missing", "no attribute 'Missing'"),
        ("model.neck.attention=broken:torch", "expected a class or a function"),
        ("model.neck.attention=broken:WrongArguments", "TypeError.*positional argument"),
        ("model.neck.attention=broken:FailingForward", r"ZeroDivision.*broken\.py, line 10"),
        ("model.neck.kind=broken:FailingForward", "not a subclass of yolo4.models.Neck"),
        ("model.backbone.kind=broken:CoarseBackbone", r"strides is \(16, 32, 64\)"),
        ("model.head.kind=broken:MissingPriors", "box_logits of shape"),
        ("loss.box=broken:compute_mean", "one value for each box"),
        ("loss.assign.kind=broken:compute_mean", "TypeError"),
        ("train.optimizer=broken:compute_mean", "TypeError"),
    ],
)
def test_invalid_component_is_rejected_before_run_is_written(
    synthetic_dataset, monkeypatch, setting, message
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "broken", raising=False)
    write_text(Path("broken.py"), BROKEN_MODULE)  # in the working directory
    with pytest.raises(yolo4.UserError, match=message) as error:
        train_small_model(synthetic_dataset, "run", setting)
    assert setting.partition("=")[2] in str(error.value)
    assert not Path("run").exists()


def test_failing_optimizer_step_names_its_key(synthetic_dataset):
    with pytest.raises(yolo4.UserError, match=r"train.optimizer=torch.optim:SparseAdam: .*dense"):
        train_small_model(synthetic_dataset, "run", "train.optimizer=torch.optim:SparseAdam")


def test_suggested_command_trusts_code_of_run(synthetic_dataset, capsys):
    train_small_model(synthetic_dataset, "run", "model.neck.attention=my_package.blocks:Gain")
    assert capsys.readouterr().out.endswith(" --trust-code\n")
