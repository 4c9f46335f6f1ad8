"""Real processes in one gloo group over loopback, which run the functions that tests send them."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import splitcore as sc

# Far more than any case needs, even on a busy machine.
TIMEOUT_SECONDS = 45

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "splitcore.distributed"])


def _serve(pipe, store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sc.set_num_threads(1)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class World:
    def __init__(self, size, folder):
        self.size, self.sound = size, True
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = (theirs, folder / "store", rank, size)
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments, lost=None):
        """Runs the function on every rank, and returns the results of all but rank `lost`."""
        self.sound = False
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = []
        for rank, pipe in enumerate(self._pipes):
            if rank != lost:
                assert pipe.poll(2 * TIMEOUT_SECONDS), f"rank {rank} hangs"
                result, failure = pipe.recv()
                assert failure is None, f"on rank {rank}:\n{failure}"
                results.append(result)
        self.sound = lost is None
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
