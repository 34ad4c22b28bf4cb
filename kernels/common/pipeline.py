"""A pipeline of stages in shared memory, between producer and consumer warps.

Each stage has a `full` and an `empty` mbarrier. Both sides count the stages that they have passed, and the count gives
the stage and the phase to wait for. `cutlass.pipeline` is not used: it elects its arriving lane by a branch, and a
branch between two wgmmas makes ptxas serialize them.
"""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.ptx.barriers import arrive_once, arrive_once_expecting


def barrier_at(address: Any) -> cute.Pointer:
    return cute.make_ptr(cutlass.Int64, address, cutlass.AddressSpace.smem, assumed_align=8)


class Pipeline:
    """`barrier(i)` points to the i-th of 2 x `stages` mbarriers."""

    def __init__(self, stages: int, barrier: Callable[[Any], cute.Pointer]) -> None:
        self.stages, self._barrier = stages, barrier

    def full(self, stage: Any) -> cute.Pointer:
        return self._barrier(stage)

    def empty(self, stage: Any) -> cute.Pointer:
        return self._barrier(self.stages + stage)

    def initialize(self, stage: Any, producers: int, consumers: int) -> None:
        """By one thread for each stage. The numbers are how many arrivals fill it, and how many empty it."""
        cute.arch.mbarrier_init(self.full(stage), producers)
        cute.arch.mbarrier_init(self.empty(stage), consumers)

    def place(self, count: Int32) -> tuple[Int32, Int32]:
        """The stage and the phase that the pipeline is at after `count` stages."""
        phases = divide(count, self.stages)
        return count - phases * self.stages, phases & 1

    def advance(self, stage: Int32, phase: Int32) -> tuple[Int32, Int32]:
        """The next place, without a division."""
        wraps = stage == self.stages - 1
        return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), phase ^ Int32(wraps)

    def wait_empty(self, stage: Int32, phase: Int32) -> None:
        """At a stage's first use this waits for the phase before the first, which counts as complete."""
        cute.arch.mbarrier_wait(self.empty(stage), phase ^ 1)

    def publish(self, stage: Int32, nbytes: Any) -> None:
        """One arrival for a whole producer warp, after its stores. The stage also waits for `nbytes` from TMA."""
        cute.arch.sync_warp()
        arrive_once_expecting(self.full(stage).toint(), nbytes)

    def wait_full(self, stage: Int32, phase: Int32) -> None:
        cute.arch.mbarrier_wait(self.full(stage), phase)

    def release(self, stage: Int32) -> None:
        """One arrival for a whole consumer warp, when it no longer reads the stage.

        The arrival does not wait for shared loads that are still queued, and TMA does not queue behind them. So unless
        a wgmma that followed the loads has been waited for, call `fence_before_async_copy` first.
        """
        cute.arch.sync_warp()
        arrive_once(self.empty(stage).toint())
