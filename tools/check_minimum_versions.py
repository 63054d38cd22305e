"""Install the lowest versions that pyproject.toml declares, and run the main commands on them.

Usage: python tools/check_minimum_versions.py [ENVIRONMENT_DIRECTORY]

The default environment is temporary. A given directory is kept, so that a rerun is fast.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
EXTRAS = ("albumentations", "download", "onnx", "pycocotools", "tune")
COMMANDS = (
    "--help",
    "predict --help",
    "train demo --out run device=cpu",
    "check run/data --out check",
    "eval run --data run/data --out eval",
    "score eval/labels.json eval/detections.json --out score",
    "predict run run/data/val/images --labels --out predict",
    "export run --format onnx --nms --out nms.onnx",
    "export run --format onnx --precision int8 --data run/data --out int8.onnx",
    "export run --format pt2 --out model.pt2",
    "export run --format darknet --out darknet",
    "eval nms.onnx --data run/data --out eval-onnx",
)
# These test what the commands above cannot detect: wrong pixels, and unchecked arguments.
TEST_PATHS = (
    "tests/data/test_images.py",
    "tests/data/test_layouts.py",
    "tests/inference/test_video.py",
    "tests/test_cli.py::test_missing_argument_is_a_usage_error",
)


def run_python(python: Path, arguments: list[str], working_directory: Path) -> bool:
    """Return whether the command succeeded."""
    print(f"$ python {shlex.join(arguments)}", flush=True)
    environment = os.environ | {"PYTHONPATH": str(PROJECT_DIRECTORY)}
    process = subprocess.run([python, *arguments], cwd=working_directory, env=environment)
    return process.returncode == 0


def install_minimum_versions(environment_directory: Path) -> Path:
    """Return the interpreter of the new environment."""
    builder = venv.EnvBuilder(with_pip=True)
    builder.create(environment_directory)
    python = Path(builder.ensure_directories(environment_directory).env_exe)
    uv_install = "-m uv pip install --quiet"
    extra_options = " ".join(f"--extra {extra}" for extra in EXTRAS)
    for command in (
        "-m pip install --quiet uv",
        f"{uv_install} --resolution lowest-direct -r pyproject.toml {extra_options}",
        f"{uv_install} hypothesis pytest pytest-xdist",
        "-m uv pip freeze",
    ):
        if not run_python(python, command.split(), PROJECT_DIRECTORY):
            sys.exit("error: the minimum versions cannot be installed.")
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_directory", nargs="?", type=Path)
    environment_directory = parser.parse_args().environment_directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        python = install_minimum_versions(
            (environment_directory or working_directory / "venv").absolute()
        )
        test_paths = [str(PROJECT_DIRECTORY / path) for path in TEST_PATHS]
        commands = [["-m", "yolo4", *command.split()] for command in COMMANDS]
        commands.append(["-m", "pytest", "-n0", "--quiet", *test_paths])
        failures = [
            shlex.join(command)
            for command in commands
            if not run_python(python, command, working_directory)
        ]
    if failures:
        sys.exit("\n".join(["error: these commands failed on the minimum versions:", *failures]))
    print("All commands passed on the minimum versions.")


if __name__ == "__main__":
    main()
