"""Which of a block's warps fill the rings and which empty them, and how they share the registers."""

from dataclasses import dataclass

from kgen.symbolic import ceil_div

GROUP_WARPS = 4
GROUP_ROWS = 64  # of one wgmma
MOST_RESIDENT = 4
_WARP_THREADS = 32
_REGISTER_FILE = 512  # for one thread of each warpgroup together
_REGISTER_GRANULE = 8


@dataclass(frozen=True, kw_only=True)
class Roles:
    consumers: int  # warpgroups
    pingpong: bool = False  # two consumers take tiles in turn, so that one's epilogue hides behind the other's products
    abreast: bool = False  # the consumers share a tile that spans whole rows by its columns, and not by its rows
    cluster: int = 1  # blocks that take neighbouring tiles, and share the loads of some slots
    across: int = 1  # those of the cluster that take neighbouring columns instead. Ranks count down the rows first.
    parts: int = 1  # or else blocks that take one tile, and each a part of its sums. They do not stay for another.
    resident: int = 1  # blocks that an SM has the registers for
    gathers: bool = False  # a whole warpgroup produces, and not one thread
    warp_produces: bool = False  # or else a whole warp does, whose leader issues TMA
    producer_registers: int = 40

    @property
    def sharing(self) -> int:
        """How many consumers share one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def stacked(self) -> int:
        """How many consumers share out one tile's rows."""
        return 1 if self.abreast else self.sharing

    @property
    def consumer_warps(self) -> int:
        return GROUP_WARPS * self.consumers

    @property
    def trades_registers(self) -> bool:
        """A lone consumer has enough as it is, and blocks that share an SM have none for idle warps."""
        return self.consumers > 1 and self.resident == 1

    @property
    def blocks(self) -> int:
        """Of a cluster."""
        return self.cluster * self.parts

    @property
    def threads(self) -> int:
        # Registers move between whole warpgroups.
        return _WARP_THREADS * (self.consumer_warps + (GROUP_WARPS if self.trades_registers or self.gathers else 1))

    @property
    def consumer_registers(self) -> int:
        if self.resident > 1:
            share = _REGISTER_FILE // ceil_div(self.resident * self.threads, GROUP_WARPS * _WARP_THREADS)
            return share - share % _REGISTER_GRANULE
        # A block starts with the same whole granules for each warpgroup.
        consumers = max(2, self.consumers)
        block = _REGISTER_FILE - _REGISTER_FILE % ((consumers + 1) * _REGISTER_GRANULE)
        share = (block - self.producer_registers) // consumers
        return share - share % _REGISTER_GRANULE
