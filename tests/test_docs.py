import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch
import typer

import yolo4
from tests.helpers import FAST_OVERRIDES, write_text
from tests.option_cases import list_option_cases
from yolo4 import api, options
from yolo4.cli import app
from yolo4.config.loading import load_config, merge_overrides
from yolo4.studies.search_space import read_search_space
from yolo4.studies.study import read_study

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITHOUT_RUNNABLE_SNIPPETS = ("api.md",)
SPEC_READERS = {"ablate": read_study, "tune": read_search_space}


def run_write_docs(*arguments):
    command = [sys.executable, ROOT / "tools/write_docs.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_generated_pages_are_up_to_date():
    result = run_write_docs("--check")
    assert result.returncode == 0, result.stderr


def test_check_names_only_the_stale_page_and_does_not_rewrite_it(tmp_path):
    shutil.copy(ROOT / "docs/options.md", tmp_path)
    stale_page = write_text(tmp_path / "api.md", "# Python API\n")
    result = run_write_docs("--check", tmp_path)
    assert result.returncode == 1
    assert "api.md" in result.stderr and "options.md" not in result.stderr
    assert stale_page.read_text() == "# Python API\n"


def test_api_page_covers_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert not [name for name in yolo4.__all__ if not re.search(rf"yolo4\.{name}\b", page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    sections = "data|augment|model|loss|drop|train|nms|inference"
    for key in re.findall(rf"(?<![\w/.-])((?:{sections})\.[a-z_.]+)=", text):
        assert key in {option.key for option in options()}


def test_block_on_extending_page_is_the_example_packages():
    (code,) = find_code_blocks(ROOT / "docs/extending.md", "python")
    snippet = {}
    exec(code, snippet)
    example = runpy.run_path(ROOT / "docs/example_package/my_package/blocks.py")
    x = torch.rand(1, 8, 4, 4)
    assert torch.equal(snippet["Gain"](8)(x), example["Gain"](8)(x))


def test_techniques_page_lists_every_technique():
    page = (ROOT / "docs/techniques.md").read_text("utf-8")
    keys = {case.key for case in list_option_cases() if not case.is_hyperparameter}
    assert not {key for key in keys if key not in page}


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^(pip .*pytest)", README.read_text(encoding="utf-8"), re.M)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def find_commands(page):
    """Return the arguments of each yolo4 command, including the optional ones in brackets."""
    commands = []
    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        match = re.search(r"(?:^|&& |-m )yolo4 (.*)", line)
        if match and "$" not in line:
            text = re.sub(r"\[key=value \.\.\.\]|[\[\]]", "", match[1])
            commands.append(shlex.split(text, comments=True))
    return commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_yaml_blocks_load(page, tmp_path):
    commands = typer.main.get_command(app).commands
    for name, *arguments in find_commands(page):
        parameters = commands[name].make_context(name, arguments).params
        if name == "train":
            load_config("small", parameters["overrides"] or ())
        elif name in SPEC_READERS:
            spec = parameters.get("study") or parameters["config"]
            path = ROOT / spec if spec.startswith("docs/") else spec
            SPEC_READERS[name](path, "DATA", parameters["overrides"] or ())
    for text in find_code_blocks(page, "yaml"):
        path = write_text(tmp_path / "file.yaml", text)
        if "factors:" in text:
            SPEC_READERS["ablate"](path, "DATA")
        elif "ranges:" in text:
            SPEC_READERS["tune"](path, "DATA")
        else:
            load_config(path)


@pytest.mark.slow
def test_readme_commands_and_python_snippets_run(synthetic_dataset, monkeypatch):
    """They run in order, in an empty directory. Training is shortened, and studies are dry runs."""
    shutil.copytree(synthetic_dataset, "DATA")
    shutil.copytree(synthetic_dataset / "val", "DATA/test")
    dataset_config = (synthetic_dataset / "data.yaml").read_text()
    write_text(Path("DATA/data.yaml"), f"{dataset_config}test: test/images")
    shutil.copy(synthetic_dataset / "val/images/00000.jpg", "photo.jpg")
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 5, (256, 256))
    video.write(cv2.imread("photo.jpg"))
    video.release()

    def add_fast_overrides(function, **fixed_keywords):
        def wrapper(*arguments, overrides=(), **keywords):
            overrides = merge_overrides(overrides, [*FAST_OVERRIDES, "data.generate=20"])
            return function(*arguments, overrides=overrides, **keywords | fixed_keywords)

        return wrapper

    for module in (api, yolo4):
        monkeypatch.setattr(module, "train", add_fast_overrides(module.train))
        monkeypatch.setattr(module, "ablate", add_fast_overrides(module.ablate, dry_run=True))
    for arguments in find_commands(README):
        assert not app(arguments, standalone_mode=False), arguments
    for page in PAGES:
        if page.name in PAGES_WITHOUT_RUNNABLE_SNIPPETS:
            continue
        for code in find_code_blocks(page, "python"):
            exec(code, {})
