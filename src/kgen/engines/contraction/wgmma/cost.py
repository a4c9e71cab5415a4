"""What a wgmma schedule does, counted for the cost model. Each term is a first guess in microseconds."""

import math
from dataclasses import replace

from kgen.engines import cost
from kgen.engines.contraction.facts import Facts
from kgen.engines.contraction.split import combine_terms
from kgen.engines.contraction.wgmma import rows as gathering
from kgen.engines.contraction.wgmma.blocking import Blocking
from kgen.engines.contraction.wgmma.edges import zero_rows
from kgen.engines.contraction.wgmma.factors import LONGEST_RUN
from kgen.engines.contraction.wgmma.holding import held_slot
from kgen.engines.contraction.wgmma.pack import varying
from kgen.engines.pipeline.roles import GROUP_ROWS
from kgen.engines.pipeline.sinks import Store
from kgen.engines.pipeline.tma import Slot
from kgen.normal.contraction import Contraction
from kgen.normal.loops import innermost
from kgen.symbolic import ONE, ceil_div, round_up

_SINK_CYCLES = 1.5  # for each instruction: from gated, logsumexp and argmax epilogues, with and without pingpong
# Guesses. An SM issues 128 threads' instructions a cycle at most, and fewer the fewer warps it has to choose from.
_ISSUED_PER_CYCLE, _STEP_CYCLES = {1: 60, 2: 80, 3: 100}, 100
_CACHE_CYCLES = 600  # for a step's factors to come from L2, which they do one step ahead
_EPILOGUE_REGISTERS, _LOAD_REGISTERS = 32, 26
_PORT_BYTES = 56  # that reach an SM in a cycle
_SAME_LINE_US = 0.009  # from one SM's read of a line to the next one's
_COPY_CYCLES = 32  # for a warpgroup to gather 16 bytes in each thread
_COLUMN_SCALE_INSTRUCTIONS = 12  # in the two threads that each row has to itself


def terms_of(blocking: Blocking, facts: Facts, store: Store, stages: int, parts: int, tiles: int) -> dict[str, float]:
    target, kind, (block_m, block_n, block_k) = facts.target, blocking.arithmetic, blocking.tile
    steps, jobs = ceil_div(facts.k, block_k * parts), tiles * parts
    joined, blocks = blocking.joined, blocking.roles.blocks
    turns = ceil_div(jobs // blocks, cost.resident_clusters(target, blocks, blocking.resident))
    # The waves are those of the busiest SM.
    waves = max((turns - 1) * blocking.resident + 1, ceil_div(jobs, cost.usable_sms(target, blocks)))
    zeros = zero_rows(blocking, facts, parts)
    padding = (max(0, block_m - facts.m) + max(0, block_n - facts.n)) * (not facts.spread)  # the zeros of every tile
    row_us = waves * steps * block_k * kind.b_type.bytes / 128 / cost.CYCLES_PER_US  # at a cycle for each line
    together, parts = min(max(1, waves), blocking.resident), parts // joined  # and now the parts that are stored
    rate = target.tensor_flops_per_us / target.sm_count * 16 / kind.b_type.bits
    products = blocking.products * len(kind.transform.products)
    multiplying = waves * steps * 2 * block_m * block_n * block_k * products / rate
    unrested = multiplying
    if blocking.rests and facts.spread:
        own_rows, job_rows = block_m // blocking.roles.stacked, block_m * blocking.cluster
        busy = facts.spread.tiles(own_rows) * own_rows / (facts.spread.tiles(job_rows) * job_rows)
        # The blocks of a cluster keep in step, so one that rests only saves power.
        multiplying *= max(busy, (1 + busy) / 2 * (blocking.cluster > 1))
    held = held_slot(blocking, facts, stages, parts * joined)
    loaded = steps * sum((1 if slot == held else waves) * slot.loaded_bytes / slot.cluster for slot in blocking.slots)
    stored = blocking.wiring.form.epilogue.main
    # Instructions that each of a warp's threads spends on one tile's epilogue.
    storing = {"tma": 0.75 * store.element_bytes, "direct": 10 / store.width, "rows": 2 + 14 / store.width}[store.kind]
    per_element = facts.epilogue_ops * (parts == 1) + storing * bool(stored)
    # A store that is not contiguous along n splits its index into loops for every element.
    per_element += 12 * (len(blocking.wiring.form.n) > 1 and parts == 1) / store.width
    ending = block_m * round_up(block_n, store.columns) / 128 * per_element / cost.CYCLES_PER_US
    exposed = 1 if blocking.pingpong else turns
    layout, in_registers = blocking.best_layout(stages, store, blocking.room(target)), kind.transform.in_registers
    splits = in_registers and not blocking.way.widening
    buffered = (layout.slabs + blocking.held_slabs(store, layout.slabs)) * store.slab_bytes * 4 * blocking.roles.sharing
    tile_bytes = block_m * block_n * (4 if parts > 1 else stored.dtype.bytes if stored else 0)
    undrained_bytes = max(0, tile_bytes - buffered * (store.kind == "tma")) * min(1, jobs / target.sm_count)
    gathered = sum(slot.rows * block_k for slot in blocking.gathering if not blocking.gathers_rows)
    memory_us = _moved_bytes(blocking, facts) / target.bytes_per_us
    filled = jobs / round_up(max(1, jobs), target.sm_count)
    feeds, has_sinks = blocking.wiring.feeds, bool(blocking.wiring.form.epilogue.sinks)
    return {
        "launch": 2.5,
        "cluster": 0.3 * math.log2(blocking.sharers),
        # With half of shared memory or less, a block can start while the kernel before it ends.
        "late_start": 0.5 * ((together + 1) * layout.bytes > target.shared_bytes or blocking.roles.trades_registers),
        "joining": (joined > 1) * turns * 0.4,
        "joined_blocks": (joined > 2) * waves * joined / 20,
        "joined_bytes": waves * blocking.joined_bytes / 30e3,
        # Blocks are not dealt evenly among SMs that have room for several, and least so in large clusters.
        "crowding": (blocking.resident > 1) * multiplying / together / 4,
        "crowded_loads": (blocking.resident > 1) * (1 + (joined > 2)) * loaded / together / 400e3,
        "spilling": waves * _spilled_registers(blocking, store) * 0.06 * (parts == 1),
        "resting": (unrested - multiplying) / 4,
        # A stage is released only once the next is in use, so with two no load overlaps the products.
        "two_stages": (stages == 2 and kind.fold.overlaps) * loaded / together / 200e3,
        "ending_work": exposed * block_m * block_n / 128 * facts.epilogue_ops * (parts == 1) / cost.CYCLES_PER_US / 4,
        "short_runs": _short_runs_us(blocking, facts),
        "scattered": waves * ending * (bool(stored) and store.kind == "direct" and store.width == 1) / 4,
        "first_step": layout.rings[0].stage_bytes / 60e3,
        "ending": exposed * ending,
        # Stores that the consumers must wait for, at one SM's share of the write rate.
        "draining": exposed * undrained_bytes / 25e3,
        "tile_changes": exposed * 0.2,
        **_slab_terms(blocking, store, layout.slabs, exposed, waves),
        "zeros": row_us * zeros / 2,
        "padding_bound": row_us * padding * 8,
        # Blocks of a cluster, and consumers of one tile, each wait whenever another does.
        "in_step": multiplying * (blocking.sharers > 1) / 30,
        "together": multiplying * (not blocking.pingpong and not has_sinks) / 30,  # `sinks` has that in it
        # Over several waves of a long split, tiles drift apart, and stop finding each other's lines in L2.
        "drifting": (parts > 1 and turns > 1 and facts.total_bytes > cost.L2_BYTES) * loaded / 400e3,
        "few_stages": multiplying * max(0, 5 - stages) / 50,
        "small_turns": multiplying * (blocking.pingpong and block_m == GROUP_ROWS) / 20,
        "wide_cluster": multiplying * (blocking.sharers > 4) / 50,
        "idle_sms": memory_us * (1 - filled) / 15,
        "ending_alone": ending * (blocking.roles.sharing == 1),
        # Large products run against the power limit, so every byte that moves on the chip slows the clock.
        "operand_energy": multiplying * 4 / blocking.instruction_n,
        "load_energy": loaded * min(1, jobs / target.sm_count) / 1e6,
        "ending_energy": waves * ending * filled / 2,
        "multiply_bound": multiplying,
        "split_bound": waves
        * steps
        * splits
        * (block_m * block_k / 16 + block_m * block_n / 128 + 200)
        / cost.CYCLES_PER_US,
        "alone_bound": (blocking.consumers * together == 1) * (multiplying + waves * steps * splits * 0.3),
        "shared_bound": multiplying * (0 if in_registers else 64 / blocking.instruction_n),
        "ending_bound": waves * ending,
        "latency_bound": turns * steps / (stages - 1) * 0.7,
        "steps_bound": turns * steps * 0.08,
        "cache_bound": loaded / 50e3,
        "same_lines_bound": _most_reads(blocking, facts, held) * _SAME_LINE_US,
        "memory_bound": memory_us,
        # A gathering producer waits for its loads and then cuts them up, with nothing to overlap either.
        "gather_bound": waves * steps * (0.8 + gathered / 12e3) * bool(gathered),
        "gather_energy": waves * steps * gathered / 100e3,
        "packs": 1.5 * sum(feed.pack_bytes > 0 for feed in feeds),
        "pack_bytes": sum(feed.pack_bytes for feed in feeds) / target.bytes_per_us,
        **_sink_terms(blocking, facts, exposed),
        **_group_terms(blocking, waves * steps, stages, max(multiplying, memory_us)),
        **_quantised_terms(blocking, waves * steps, together),
        **combine_terms(facts, parts),
        **(_window_terms(blocking, facts, waves * steps, parts) or _line_terms(blocking, facts, waves * steps)),
    }


def _moved_bytes(blocking: Blocking, facts: Facts) -> float:
    """A copy is smaller than its operand where a stride skips most of that."""
    sides = ((blocking.wiring.a, blocking.a, facts.a, facts.m), (blocking.wiring.b, blocking.b, facts.b, facts.n))
    spared = (
        max(0, layout.total_bytes - facts.batch * rows * facts.k * slot.planes * slot.dtype.bytes)
        for feed, slot, layout, rows in sides
        if feed.pack_bytes
    )
    return facts.total_bytes - sum(spared)


def _slab_terms(blocking: Blocking, store: Store, slabs: int, exposed: int, waves: int) -> dict[str, float]:
    count, by_tma, form = blocking.slabs_of(store), store.kind == "tma", blocking.wiring.form
    elements = waves * blocking.tile[0] * blocking.tile[1]
    is_scattered = store.kind == "direct" and store.width == 1 and bool(form.epilogue.main)
    return {
        "slabs": count * 0.03 + exposed * count * 0.006,
        "slab_waits": by_tma * exposed * (ceil_div(count, slabs) - 1) * 0.05,
        "slabs_bound": waves * count * 0.15 / (1 + blocking.pingpong) * (store.kind != "direct"),
        "torn_lines": (by_tma and not store.turned and blocking.columns * store.element_bytes % 128 != 0)
        * elements
        / 2e5,
        "turned": store.turned * elements / 2e5,
        # L2 is slow to take part of a sector, as each phase of a stride writes it.
        "torn_sectors": (is_scattered and _leaves_gaps(form)) * elements / 2e3,
        "pixel_splits": (len(form.n) > 1) * elements / store.width / 2e4,
    }


def _leaves_gaps(form: Contraction) -> bool:
    """Whether no side of a tile runs along the output's neighbouring elements."""
    stored = form.epilogue.main
    return stored is not None and all(stored.stride(innermost(side)) != ONE for side in (form.m, form.n))


def _most_reads(blocking: Blocking, facts: Facts, held: Slot | None) -> float:
    """How often one line of an operand is asked for."""
    form, reads = blocking.wiring.form, []
    for slot, operand, others in (
        (blocking.a, form.a, facts.n / blocking.tile[1]),
        (blocking.b, form.b, facts.m / blocking.tile[0]),
    ):
        tiles = others * (1 if varying(form.batch, operand) else facts.batch)
        reads.append((facts.target.sm_count if slot == held else tiles) / slot.cluster)
    return max(reads)


def _spilled_registers(blocking: Blocking, store: Store) -> int:
    """ptxas starts most of an epilogue's loads at once, and has to keep them beside the sums."""
    form = blocking.wiring.form
    is_scattered = len(form.n) > 1 or (store.kind == "direct" and store.width == 1 and len(form.m) > 1)
    loads = len(form.epilogue.loads) + 4 * is_scattered  # such addresses take as many
    wanted = blocking.sums + _EPILOGUE_REGISTERS + _LOAD_REGISTERS * loads
    return max(0, wanted - blocking.roles.consumer_registers) if loads > 1 and blocking.sums >= 96 else 0


def _short_runs_us(blocking: Blocking, facts: Facts) -> float:
    slot, layout = max((blocking.a, facts.a), (blocking.b, facts.b), key=lambda pair: pair[1].total_bytes)
    as_loaded = replace(layout, k_major=slot.k_major, element_bytes=slot.dtype.bytes)
    return 0 if blocking.wiring.windows else facts.short_runs_us(as_loaded, slot.rows, slot.block_k)


def _sink_terms(blocking: Blocking, facts: Facts, exposed: int) -> dict[str, float]:
    """The tensor cores wait for all of a sink's work, at the ends of `exposed` tiles."""
    instructions = exposed * blocking.tile[0] * blocking.tile[1] / 128 * facts.epilogue_ops
    return {"sinks": instructions * _SINK_CYCLES / cost.CYCLES_PER_US} if blocking.wiring.form.epilogue.sinks else {}


def _group_terms(blocking: Blocking, steps: int, stages: int, busy_us: float) -> dict[str, float]:
    """Of a product in groups. `steps` are those of one SM."""
    if not blocking.wiring.form.ragged:
        return {}
    # Short tiles waste few rows, but ask for more bytes than an SM takes in. The fitted shapes never chose them.
    loading = steps * sum(slot.loaded_bytes for slot in blocking.slots) / _PORT_BYTES / cost.CYCLES_PER_US
    port = {"starved": max(0, loading - busy_us)}
    if not blocking.gathers_rows:
        return port
    # A producer that gathers rows waits for L2 once in as many steps as it has in flight.
    cycles = max(
        _CACHE_CYCLES / (gathering.lag(stages) + 1),
        _STEP_CYCLES + _COPY_CYCLES * gathering.rounds(blocking.gathering[0]),
    )
    return port | {"rows_bound": steps * cycles / cost.CYCLES_PER_US}


def _quantised_terms(blocking: Blocking, steps: int, together: int) -> dict[str, float]:
    """The consumers' own instructions in the main loop. `steps` are those of one SM."""
    (block_m, block_n, block_k), widening, scaling = blocking.tile, blocking.way.widening, blocking.way.scaling
    if not widening and not scaling:
        return {}
    instructions = block_m * widening.instructions(block_k) if widening else 0
    if scaling:
        instructions += block_m * (block_n + _COLUMN_SCALE_INSTRUCTIONS * scaling.column_scales(block_n))
    cycles = instructions / _ISSUED_PER_CYCLE[min(3, blocking.roles.sharing * together)] + _STEP_CYCLES / together
    if widening and widening.run < LONGEST_RUN and block_n <= 64:
        cycles = max(cycles, _CACHE_CYCLES / together)
    return {"quantised_bound": steps * cycles / cost.CYCLES_PER_US}


def _line_terms(blocking: Blocking, facts: Facts, steps: int) -> dict[str, float]:
    """A line of a box that straddles two cache lines costs TMA as much as two. `steps` are those of one SM."""
    lines = straddling = 0.0
    for slot, feed in zip(blocking.slots, blocking.wiring.feeds, strict=True):
        layout = facts.a if slot.row == "m" else facts.b
        count = steps * slot.lines * slot.boxes * slot.planes / slot.cluster / cost.CYCLES_PER_US
        count *= slot not in blocking.gathering
        ragged_pitch = not feed.pack_bytes and layout.pitch_bytes % slot.line_bytes != 0
        lines += count
        straddling += count * (ragged_pitch or (not slot.k_major and slot.rows % slot.line_elements != 0))
    return {"lines_bound": 2 * (lines + straddling), "straddled_bound": 4 * straddling, "straddling": straddling / 2}


def _window_terms(blocking: Blocking, facts: Facts, steps: int, parts: int) -> dict[str, float]:
    """What a convolution's loads cost beyond a matrix's. `steps` are those of one SM."""
    if not (windows := blocking.wiring.windows):
        return {}
    image, other = (blocking.a, blocking.b) if windows.operand == "a" else (blocking.b, blocking.a)
    rows = (facts.m if windows.operand == "a" else facts.n) if image.k_major else image.rows
    other_rows = facts.n if windows.operand == "a" else facts.m
    other_straddles = not other.k_major and other.rows % other.line_elements != 0
    image_us, other_us = (steps * x.lines * x.boxes * x.planes / cost.CYCLES_PER_US for x in (image, other))
    unread_bytes = windows.skipped * (facts.a if windows.operand == "a" else facts.b).total_bytes
    return {
        "memory_bound": (facts.total_bytes - unread_bytes) / facts.target.bytes_per_us,
        # TMA takes about two cycles over a line, however short. It writes zeros far slower than it copies.
        "lines_bound": 2 * (image_us * (1 + windows.straddles / 2) + other_us * (1 + other_straddles)),
        "outside_bound": image_us * (2 + windows.outside * image.line_bytes / 16),
        "straddling": (image_us * windows.straddles + other_us * other_straddles) / 2,
        "other_zeros_bound": other_us * (2 + max(0, 1 - other_rows / other.rows) * other.line_bytes / 16),
        # L2 serves a line once to SMs that ask for it together, but again for each of one SM's taps.
        "windows_bound": facts.batch * rows * facts.k * image.dtype.bytes / 6e6,
        "image_as_b": image_us / 4 * (windows.operand == "b" and image.k_major),
        "scattered_parts": (parts > 1 and facts.out_width == 1) * facts.batch * facts.m * facts.n / 2e5,
    }
