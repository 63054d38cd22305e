"""Process group setup, under torchrun or for a list of local devices."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import psutil
import torch
from torch import distributed as dist

from yolo4.device import choose_device
from yolo4.distributed.context import SINGLE_PROCESS, ConnectionLostError, DistributedContext
from yolo4.distributed.local_ranks import RENDEZVOUS_DIRECTORY_ENV, start_local_ranks

# It covers the time for which another rank may be busy reading the dataset or compiling.
COLLECTIVE_TIMEOUT = timedelta(minutes=20)
GLOO_INTERFACE_ENV = "GLOO_SOCKET_IFNAME"


def is_distributed_launch() -> bool:
    """Return whether a launcher, such as torchrun, started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def is_worker_rank() -> bool:
    """Return whether a launcher started this process with a non-zero rank."""
    return is_distributed_launch() and int(os.environ["RANK"]) > 0


@contextmanager
def init_distributed(devices: str = "auto") -> Iterator[DistributedContext]:
    """Join the launcher's process group or, for a list of `devices`, start one as its rank 0."""
    names = devices.split(",")
    if len(names) == 1 and not is_distributed_launch():
        yield SINGLE_PROCESS
        return
    with ExitStack() as stack:
        if is_distributed_launch():
            context = _read_context()
            directory = os.environ.get(RENDEZVOUS_DIRECTORY_ENV)
            if directory:
                Path(directory, str(context.rank)).touch()
        else:
            for name in names:
                choose_device(name)  # reject a missing GPU before any rank starts
            context = DistributedContext(world_size=len(names), local_world_size=len(names))
            directory = stack.enter_context(start_local_ranks(len(names)))
        _init_process_group(context, directory)
        stack.callback(dist.destroy_process_group)
        try:
            yield context
        except ConnectionLostError:
            if directory and not context.is_main_process:  # rank 0 reports to the same terminal
                raise SystemExit(1) from None
            raise


def _read_context() -> DistributedContext:
    return DistributedContext(
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def _init_process_group(context: DistributedContext, rendezvous_directory: str | None) -> None:
    store: dist.Store
    if rendezvous_directory:  # a file store opens no port
        store = dist.FileStore(str(Path(rendezvous_directory, "store")), context.world_size)
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
    # torchrun keeps its store when it restarts the ranks.
    store = dist.PrefixStore(f"yolo4/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if sys.platform == "linux":
        interface = "lo" if rendezvous_directory else _find_interface(store, context)
        os.environ.setdefault(GLOO_INTERFACE_ENV, interface)
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
        timeout=COLLECTIVE_TIMEOUT,
        world_size=context.world_size,
        rank=context.rank,
        store=store,
    )


def _find_interface(store: dist.Store, context: DistributedContext) -> str:
    """Return the network interface through which this rank reaches the other machines.

    By default gloo advertises the address of the host name, which is 127.0.1.1 on Debian.
    """
    address = _get_source_address(os.environ["MASTER_ADDR"])
    store.set(f"address/{context.rank}", address)
    if ip_address(address).is_loopback:  # on rank 0's machine, MASTER_ADDR may be that host name
        peers = (store.get(f"address/{rank}").decode() for rank in range(context.world_size))
        if remote_peer := next((peer for peer in peers if not ip_address(peer).is_loopback), None):
            address = _get_source_address(remote_peer)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return interface
    return "lo"


def _get_source_address(host: str) -> str:
    """Return the local address that the routing table selects for `host`. No packet is sent."""
    family, *_, destination = socket.getaddrinfo(host, os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect(destination)
        return udp_socket.getsockname()[0]
