import shutil
import subprocess
import sys

import pytest

from tests.helpers import FAST_OVERRIDES, get_network_namespace_prefix, write_text

SCRIPT = """
import sys, yolo4
data, settings = sys.argv[1], sys.argv[2:]
yolo4.check(data, out="check")
run = yolo4.train("small", data, overrides=settings)
yolo4.evaluate(run, data, out="eval")
model = yolo4.export(run, "onnx", "model.onnx")
yolo4.predict(model, data + "/val/images")
yolo4.ablate("study.yaml", data, overrides=settings, parallel=1)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_yolo4_and_its_dependencies_make_no_network_calls(synthetic_dataset, tmp_path):
    write_text(tmp_path / "study.yaml", "seeds: 1\nfactors: {a: {augment.albumentations: [CLAHE]}}")
    write_text(tmp_path / "script.py", SCRIPT)
    syscall_filter = "trace=connect,sendto,sendmsg,sendmmsg"
    strace_prefix = ["strace", "--seccomp-bpf", "-f", "-e", syscall_filter, "-o", "syscalls.txt"]
    command = [sys.executable, "script.py", synthetic_dataset, *FAST_OVERRIDES]
    result = subprocess.run(
        [*get_network_namespace_prefix(), *strace_prefix, *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    syscalls = (tmp_path / "syscalls.txt").read_text()
    assert "exited with 0" in syscalls and "AF_INET" not in syscalls
