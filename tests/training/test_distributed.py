"""Training with several processes, which communicate over loopback."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

import yolo4
from tests.helpers import FAST_OVERRIDES, build_cli_command, wait_until
from tests.training.helpers import build_torchrun_command, find_free_port, read_metrics_log
from yolo4.distributed import context
from yolo4.system import kill_process_tree

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


def kill_if_running(process):
    if process.poll() is None:
        kill_process_tree(process.pid)


@pytest.mark.slow
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=needs_two_gpus)])
def test_two_ranks_equal_one_process_in_gradient_sync_bn_and_ap(trained_run, device_type):
    command = build_torchrun_command(
        "--nproc-per-node=2",
        f"--master-port={find_free_port()}",
        "-m",
        "tests.training.distributed_worker",
        trained_run.folder,
        device_type,
    )
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.slow
def test_two_nodes_resume_and_converge_after_one_is_killed(tmp_path):
    def start_nodes(stack, *arguments):
        options = ["--nnodes=2", f"--master-port={find_free_port()}"]
        nodes = []
        for rank in range(2):  # they share no directory
            working_directory = tmp_path / str(rank)
            working_directory.mkdir(exist_ok=True)
            command = build_torchrun_command(
                *options, f"--node-rank={rank}", "-m", "yolo4", "train", *arguments
            )
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=working_directory)))
            stack.callback(kill_if_running, nodes[-1])
        return nodes

    run_directory = tmp_path / "0/run"
    overrides = ["device=cpu", "data.size=128", "data.generate=200", "train.epochs=6"]
    with ExitStack() as stack:
        first_node, second_node = start_nodes(stack, "demo", "--out", "run", *overrides)
        wait_until((run_directory / "checkpoint.pt").exists)
        kill_if_running(second_node)
        assert first_node.wait(60) != 0
    with ExitStack() as stack:
        assert [node.wait(200) for node in start_nodes(stack, "--resume", "run")] == [0, 0]
    records = read_metrics_log(run_directory)
    assert [record["step"] for record in records] == [25, 50, 75, 100, 125, 150]
    assert records[-1]["AP50"] > 0.3 and not any((tmp_path / "1").iterdir())


@pytest.mark.slow
def test_device_list_starts_ranks_and_a_dead_rank_is_an_error(synthetic_dataset):
    overrides = [*FAST_OVERRIDES, "device=cpu,cpu", "train.epochs=16"]
    command = build_cli_command(
        "train", "small", "--data", synthetic_dataset, "--out", "run", *overrides
    )
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_until(Path("run/checkpoint.pt").exists)
        psutil.Process(process.pid).children()[0].kill()
        stdout, stderr = process.communicate(timeout=60)
    assert "on cpu and 1 more" in stdout and process.returncode == 1
    assert "lost its connection" in stderr and "Traceback" not in stderr
    run = yolo4.train(resume="run", overrides=["device=cpu"])
    assert [record["step"] for record in read_metrics_log(run)] == list(range(10, 81, 10))


@pytest.mark.parametrize("cause", ["Connection reset by peer", "writev: Broken pipe"])
def test_lost_connection_is_detected_on_read_and_on_write(cause, monkeypatch):
    def raise_connection_error(*_):
        raise RuntimeError(f"[gloo/transport/tcp/pair.cc:1] {cause}")

    monkeypatch.setattr(context.dist, "all_reduce", raise_connection_error)
    with pytest.raises(yolo4.UserError, match=f"lost its connection.*{cause}"):
        context.DistributedContext(0, 2).all_reduce_max(1)


def test_rank_that_exits_during_start_up_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(yolo4.UserError, match=r"Rank 1 \(world size 2\) exited"):
        yolo4.train("demo", overrides=["device=cpu,cpu"])


@pytest.mark.parametrize(
    ("device", "message"), [("0,0", "different GPUs"), ("[62, 63]", "device=62: PyTorch finds")]
)
def test_device_list_is_validated_before_any_rank_starts(device, message):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.train("demo", overrides=[f"device={device}"])
