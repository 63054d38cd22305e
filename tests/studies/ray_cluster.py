"""Runs a study on a Ray cluster of two nodes, and kills a worker during training.

Usage, in a separate network namespace: python -m tests.studies.ray_cluster STUDY DATA OUT
"""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

import yolo4
from tests.helpers import format_ap_changes, wait_until


def find_training_worker(temporary_directory):
    """Return a Ray worker that has a file open in a run that has started training, or None."""
    for preview_path in temporary_directory.glob("tmp*/batch0.jpg"):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if not process.name().startswith("ray::"):
                    continue
                if preview_path.parent in [Path(file.path).parent for file in process.open_files()]:
                    return process
    return None


def kill_training_worker(temporary_directory, killed):
    wait_until(lambda: find_training_worker(temporary_directory)).kill()
    killed.set()


def main(study, data, out, temporary_directory):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", TMPDIR=str(temporary_directory))
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        killed = threading.Event()
        threading.Thread(
            target=kill_training_worker, args=(temporary_directory, killed), daemon=True
        ).start()
        ablation = yolo4.ablate(study, data, out=out, ray=cluster.address)
        assert killed.is_set()
        print(format_ap_changes(ablation))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # Ray's sockets need a short path
        main(*sys.argv[1:], Path(directory))
