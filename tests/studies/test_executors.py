import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import format_ap_changes, get_network_namespace_prefix

pytestmark = pytest.mark.xdist_group("studies")


@pytest.mark.slow
def test_ray_reproduces_the_local_table_after_a_worker_is_killed(
    ablation, study_file, synthetic_dataset, tmp_path
):
    pytest.importorskip("ray")
    command = [sys.executable, "-m", "tests.studies.ray_cluster"]
    process = subprocess.run(
        [*get_network_namespace_prefix(), *command, study_file, synthetic_dataset, tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert "8 runs, 2 at a time" in process.stdout
    assert process.stdout.splitlines()[-1] == format_ap_changes(ablation)
    assert len(list(tmp_path.glob("runs/*/last.safetensors"))) >= 6
