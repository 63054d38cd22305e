"""Typical cluster configurations, emulated with Linux namespaces."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.helpers import (
    FAST_OVERRIDES,
    build_cli_command,
    get_network_namespace_prefix,
    wait_until,
    write_text,
)
from tests.training.helpers import build_torchrun_command, find_free_port, read_metrics_log
from yolo4.serialization.checkpoint import load_checkpoint
from yolo4.system import kill_process_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux namespaces")

# Two hosts on a veth pair. Each maps its own name to 127.0.1.1, as Debian's installer does.
TWO_HOSTS_SCRIPT = """
set -e
configure() {
    echo "127.0.0.1 localhost\n127.0.1.1 $1\n$3" > hosts-$1
    mount --bind hosts-$1 /etc/hosts
    hostname $1
    ip link set lo up
    ip address add $2/24 dev $1
    ip link set $1 up
}
if [ "$1" = second ]; then
    touch ready
    until ip link show beta >/dev/null 2>&1; do sleep 0.05; done
    configure beta 10.9.0.2 "10.9.0.1 alpha"
    exec {second}
fi
unshare --net --mount --uts sh "$0" second &
until [ -e ready ]; do sleep 0.05; done
ip link add alpha type veth peer name beta netns $!
configure alpha 10.9.0.1 "10.9.0.2 beta"
{first}
wait $!
"""


def run_to_completion(arguments, **options):
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as process:
        try:
            output, _ = process.communicate(timeout=150)
        except subprocess.TimeoutExpired:
            kill_process_tree(process.pid)
            raise
    assert process.returncode == 0, output[-3000:]
    return output


@pytest.mark.slow
def test_two_hosts_whose_names_resolve_to_loopback_train_together(synthetic_dataset, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    script = TWO_HOSTS_SCRIPT
    for rank, placeholder in enumerate(("{first}", "{second}")):
        options = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=alpha", "-m", "yolo4"]
        command = build_torchrun_command(
            *options, "train", "small", "--data", synthetic_dataset, "--out", "run", *FAST_OVERRIDES
        )
        script = script.replace(placeholder, shlex.join(command))
    run_to_completion(
        [
            *get_network_namespace_prefix(),
            "--mount",
            "--uts",
            "sh",
            write_text(Path("hosts.sh"), script),
        ]
    )
    assert read_metrics_log("run")[-1]["step"] == 10


@pytest.mark.slow
def test_sigterm_to_every_process_of_a_torchrun_job_writes_a_checkpoint(
    synthetic_dataset, tmp_path
):
    """Rank 0 pauses inside a step, so that it receives both signals before it can save."""
    script = """
import pathlib, sys, time, yolo4
class Pause(yolo4.Callback):
    def on_step_end(self, state):
        if state.step == 4:
            pathlib.Path("paused").touch()
            time.sleep(4)
yolo4.train("small", sys.argv[1], out=sys.argv[2], overrides=sys.argv[3:], callbacks=[Pause()])
"""
    options = ["--nproc-per-node=2", f"--master-port={find_free_port()}"]
    arguments = [
        write_text(Path("job.py"), script),
        synthetic_dataset,
        tmp_path,
        *FAST_OVERRIDES,
        "data.workers=1",
    ]
    with subprocess.Popen(
        build_torchrun_command(*options, *arguments), stderr=subprocess.DEVNULL
    ) as launcher:
        try:
            wait_until(Path("paused").exists)
            for process in psutil.Process(launcher.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):  # simultaneous signals would be merged
                launcher.wait(1.5)
            launcher.send_signal(signal.SIGTERM)
            launcher.wait(60)
        finally:
            if launcher.poll() is None:
                kill_process_tree(launcher.pid)
    assert load_checkpoint(tmp_path)["step"] == 4


@pytest.mark.slow
def test_ranks_start_with_special_characters_in_tmpdir(synthetic_dataset, tmp_path):
    (temporary_directory := tmp_path / "my temp 100%?").mkdir()
    arguments = build_cli_command(
        "train", "small", "--data", synthetic_dataset, *FAST_OVERRIDES, "device=cpu,cpu"
    )
    output = run_to_completion(arguments, env=os.environ | {"TMPDIR": str(temporary_directory)})
    assert "on cpu and 1 more" in output and "Next: " in output


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["on", "off"])
def test_forkserver_workers_run_with_less_shared_memory_than_the_images_need(
    synthetic_dataset, cache
):
    script = """
import json, multiprocessing, sys, yolo4
if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    yolo4.train("small", sys.argv[1], out="run", overrides=json.loads(sys.argv[2]))
"""
    overrides = [
        *FAST_OVERRIDES,
        "data.size=256",
        "train.batch=1",
        "train.epochs=1",
        "data.workers=2",
    ]
    job = [sys.executable, write_text(Path("job.py"), script), synthetic_dataset]
    job.append(json.dumps([*overrides, f"data.cache={cache}"]))
    shell = 'mount -t tmpfs -o size=2m tmpfs /dev/shm && exec "$@"'  # the images take 3.9 MB
    output = run_to_completion(
        [*get_network_namespace_prefix(), "--mount", "sh", "-c", shell, "sh", *job]
    )
    assert "instead of" not in output and read_metrics_log("run")[-1]["step"] == 20


def test_slurm_example_requests_cpus_for_every_rank():
    page = (Path(__file__).parents[2] / "docs/long-runs.md").read_text("utf-8")
    script = page[page.index("#SBATCH") :].partition("```")[0]
    cpu_count, rank_count = (
        int(re.search(rf"{option}[= ](\d+)", script)[1])
        for option in ("#SBATCH.*--cpus-per-task", "--nproc-per-node")
    )
    assert cpu_count >= 4 * rank_count and "srun --cpus-per-task" in script
