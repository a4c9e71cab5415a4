"""How a reduction's rows and columns are dealt to threads. A row is one kept index, and a column one reduced index."""

from dataclasses import dataclass

from kgen.engines.maps.accessors import Ends, Run
from kgen.engines.schedule import YES_NO, Knobs
from kgen.model.graph import Node, uncast, walk
from kgen.normal.folds import Fold, in_two_sweeps
from kgen.normal.loops import Access, extent_of, innermost
from kgen.normal.nest import Nest, Store, largest
from kgen.symbolic import Values
from kgen.tables.targets import Target


@dataclass(frozen=True)
class Schedule:
    threads: int
    lanes: int  # the threads of a block that share a row
    width: int
    unroll: int  # the runs that a thread has in flight, or holds
    keep: bool = False  # the row stays in registers from one sweep to the next
    cluster: int = 1  # blocks that share a row through each other's shared memory
    split: int = 1  # blocks that share a row through the workspace
    atomic: bool = False

    @property
    def knobs(self) -> Knobs:
        return {name: YES_NO[value] if isinstance(value, bool) else value for name, value in vars(self).items()}


@dataclass(frozen=True)
class Blocking:
    schedule: Schedule
    target: Target
    across: bool  # memory runs across the rows, so runs and neighbouring threads do too
    ends: Ends
    leader: Access | None

    @property
    def run(self) -> Run:
        return Run("row" if self.across else "column", self.schedule.width, self.ends, self.leader)

    @property
    def row_run(self) -> Run:
        """Of what is read or written once for each row."""
        return self.run if self.across else Run("row", 1)

    @property
    def teams(self) -> int:
        """The groups of threads in a block that have rows of their own."""
        return max(1, self.schedule.threads // self.schedule.lanes)

    @property
    def block_rows(self) -> int:
        return self.teams * self.row_run.width

    @property
    def span(self) -> int:
        """The columns that one run of each thread covers."""
        return self.schedule.cluster * self.schedule.lanes * (1 if self.across else self.schedule.width)

    @property
    def capacity(self) -> int:
        """The longest row that fits in one step."""
        return self.span * self.schedule.unroll - (self.schedule.width - 1) * (self.ends == Ends.SHIFTED)

    @property
    def near(self) -> int:
        """The lanes of a team that are in one warp."""
        within = self.target.lanes // self.teams if self.across else self.target.lanes
        return max(1, min(self.schedule.lanes, within))

    @property
    def warps(self) -> int:
        """The warps that a team has lanes in."""
        return self.schedule.lanes // self.near

    @property
    def mailboxes(self) -> int:
        return self.warps * (self.warps > 1) + (self.schedule.cluster > 1)

    def exchange_bytes(self, fold: Fold) -> int:
        """The shared memory in which warps leave their states, and then the block its own."""
        return self.mailboxes * self.block_rows * len(fold.start) * fold.dtype.bytes


def leader_of(nest: Nest, values: Values) -> Access | None:
    return largest(filter(nest.sweeps, nest.accesses), values) or largest(nest.accesses, values)


def runs_across(nest: Nest, values: Values) -> bool:
    leader = leader_of(nest, values)
    if leader is None or not nest.reduced:
        return True
    between_rows, along_row = (abs(leader.stride(innermost(group))(values)) for group in (nest.kept, nest.reduced))
    return 0 < between_rows < along_row


def kept_on_chip(nest: Nest) -> Nest:
    return nest.with_values(lambda values: in_two_sweeps(values, extent_of(nest.reduced)))


def swept_stores(nest: Nest) -> list[Store]:
    return [store for store in nest.stores if nest.sweeps(store.access)]


def sweeps_of(nest: Nest) -> list[list[Node]]:
    """What each sweep through a row computes: the operands of each level's folds, and last the outputs, if any."""
    outputs = [store.value for store in swept_stores(nest)]
    return [[arg for fold in level for arg in fold.args] for level in nest.levels] + [outputs] * bool(outputs)


def carried_values(nest: Nest) -> list[list[Node]]:
    """After each sweep through a row that is held: what has been found so far, and later sweeps need."""
    sweeps, found, carried = sweeps_of(nest), set[Node](), []
    for index, roots in enumerate(sweeps):
        found.update(nest.varying.intersection(walk(roots, stop=lambda node: node not in nest.varying)))
        later = (root for rest in sweeps[index + 1 :] for root in rest)
        needed = walk(later, stop=lambda node: node in found or node not in nest.varying)
        carried.append(list(dict.fromkeys(uncast(node) for node in needed if node in found)))
    return carried


def swept_loads(nest: Nest, roots: list[Node]) -> list[Node]:
    reached = walk(roots, stop=lambda node: node not in nest.varying)
    return [node for node in reached if node in nest.varying and node in nest.loads]


def is_shared_by_rows(nest: Nest, node: Node) -> bool:
    """Such a load finds its data in L1, so it needs no early start and no register in the meantime."""
    return bool(nest.kept) and not any(loop in nest.loads[node].offset.coefficients for loop in nest.kept)
