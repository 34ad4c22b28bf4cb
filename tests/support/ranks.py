"""Process groups on this host alone: ranks meet through a file, and talk over the loopback interface."""

import contextlib
import datetime
import importlib
import multiprocessing
import os
from unittest import mock

import torch
import torch.distributed as dist


@contextlib.contextmanager
def process_group(rank, ranks, device, scratch):
    backend = {"cpu": "gloo", "cuda": "nccl", "meta": "fake"}[device.type]  # meta is the dry run's GPU
    if backend == "fake":
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"):
        store = dist.FileStore(str(scratch / "store"), ranks)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(minutes=3)
        )
        try:
            yield
        finally:
            dist.destroy_process_group()


def run_on_ranks(ranks, function, *arguments, scratch):
    """What `function(rank, *arguments)` returns in each of `ranks` gloo processes."""
    multiprocessing.set_forkserver_preload(["torch", "dsv4_cute"])  # imported once, not by each rank
    job = (ranks, function, arguments, scratch)
    torch.multiprocessing.start_processes(_rank_main, job, ranks, start_method="forkserver")
    return [torch.load(scratch / f"rank{rank}.pt") for rank in range(ranks)]


def _rank_main(rank, ranks, function, arguments, scratch):
    torch.set_num_threads(1)
    with process_group(rank, ranks, torch.device("cpu"), scratch):
        torch.save(function(rank, *arguments), scratch / f"rank{rank}.pt")
        dist.barrier()
