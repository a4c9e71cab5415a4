"""What every kernel on the pipeline tells its template, and how it is launched."""

from dataclasses import dataclass

from kgen.emit.params import Params
from kgen.engines.cost import clustered_sms
from kgen.engines.draft import INDEX_LIMIT, Draft, KernelCode
from kgen.engines.pipeline.layout import SharedLayout
from kgen.engines.pipeline.order import TileOrder
from kgen.engines.pipeline.roles import Roles
from kgen.engines.pipeline.sinks import SinkCode, Store
from kgen.engines.pipeline.tma import TmaLoad
from kgen.plan import SM_COUNT
from kgen.symbolic import Int, maximum, minimum


@dataclass(frozen=True, kw_only=True)
class PipelineCode(KernelCode):
    """A subclass names a template that extends `pipeline/kernel.j2`."""

    tile: tuple[int, int]  # of the output; of consumers that are abreast, the share of each
    roles: Roles
    layout: SharedLayout
    order: TileOrder
    loads: list[TmaLoad]
    store: Store
    sinks: list[SinkCode]


def hop_of(jobs: Int, cluster: int, resident_blocks: int) -> Int:
    """How many jobs run at once: as many as the SMs hold, unless there are fewer."""
    if cluster > 2:
        return minimum(jobs, maximum(1, clustered_sms(SM_COUNT) * resident_blocks // cluster))
    return minimum(jobs, SM_COUNT * resident_blocks // cluster)


def launch(draft: Draft, name: str, code: PipelineCode, params: Params) -> None:
    jobs, cluster, threads = code.order.most_jobs, code.roles.blocks, code.roles.threads
    draft.require([jobs.at_most(INDEX_LIMIT)])
    blocks = (jobs if code.roles.parts > 1 else hop_of(jobs, cluster, code.resident_blocks)) * cluster
    draft.launch(name, code, params, blocks=blocks, threads=threads, shared_bytes=code.layout.bytes, cluster=cluster)
