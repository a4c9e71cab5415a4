INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// Orders no memory access, and so waits for none.
INLINE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

// True in one lane of the warp, always the same. Unlike a test of the lane, it lets TMA be issued with no loop over lanes.
INLINE bool is_leader() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Reads the shared memory of a block of this cluster.
template <class T, int N> INLINE Vec<T, N> load_cluster(int at, int rank) {
  const void* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared_memory + at), "r"(rank));
  return *static_cast<const Vec<T, N>*>(remote);
}

INLINE void barrier_init(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

INLINE void barrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Returns once the phase of this parity is over.
INLINE void barrier_wait(int barrier, int parity) {
  asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again;}"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

INLINE void barrier_arrive(int barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

INLINE void barrier_arrive_at(int barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               :: "r"(shared_address(barrier)), "r"(rank) : "memory");
}

INLINE void barrier_arrive_expecting(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Writes 16 bytes to a block of this cluster, and counts them at its barrier.
INLINE void send_cluster(int at, Vec<u32, 4> x, int barrier, int rank) {
  asm volatile("{.reg .b32 to, full; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 full, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], { %3, %4, %5, %6 }, [full];}"
               :: "r"(shared_address(at)), "r"(shared_address(barrier)), "r"(rank), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}

// Lets TMA and wgmma see what this thread has written to shared memory.
INLINE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }
{% macro slots(first, count) %}{{ "{" }}{% for i in range(count) %}%{{ first + i }}{{ ", " if not loop.last }}{% endfor %}{{ "}" }}{% endmacro %}
{% macro operands(kind, name, count) %}{% for i in range(count) %}, "{{ kind }}"({{ name }}[{{ i }}]){% endfor %}{% endmacro %}
{% for rank in range(1, 6) %}
{% set load = "cp.async.bulk.tensor.%dd.shared::cluster.global" % rank %}
{% set common = '"r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier))' %}

INLINE void tma_load_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}]) {
  asm volatile("{{ load }}.mbarrier::complete_tx::bytes [%0], [%1, {{ slots(3, rank) }}], [%2];"
               :: {{ common }}{{ operands("r", "at", rank) }} : "memory");
}

// Brings a box only as far as L2. Later writes reach it there, so this need not await the previous kernel.
INLINE void tma_prefetch_{{ rank }}d(const TensorMap& map, const int (&at)[{{ rank }}]) {
  asm volatile("cp.async.bulk.prefetch.tensor.{{ rank }}d.L2.global [%0, {{ slots(1, rank) }}];" :: "l"(&map){{ operands("r", "at", rank) }});
}

// Delivers to the same offsets in each block of the mask.
INLINE void tma_multicast_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], u16 blocks) {
  asm volatile("{{ load }}.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {{ slots(4, rank) }}], [%2], %3;"
               :: {{ common }}, "h"(blocks){{ operands("r", "at", rank) }} : "memory");
}

INLINE void tma_store_{{ rank }}d(const TensorMap& map, int from, const int (&at)[{{ rank }}], bool evict_first = false) {
  const u64 policy = evict_first ? 0x12F0000000000000 : 0x1000000000000000;
  asm volatile("cp.async.bulk.tensor.{{ rank }}d.global.shared::cta.bulk_group.L2::cache_hint [%0, {{ slots(3, rank) }}], [%1], %2;"
               :: "l"(&map), "r"(shared_address(from)), "l"(policy){{ operands("r", "at", rank) }} : "memory");
}
{% if rank >= 3 %}

INLINE void tma_im2col_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], const u16 (&tap)[{{ rank - 2 }}]) {
  asm volatile("{{ load }}.im2col.mbarrier::complete_tx::bytes [%0], [%1, {{ slots(3, rank) }}], [%2], {{ slots(3 + rank, rank - 2) }};"
               :: {{ common }}{{ operands("r", "at", rank) }}{{ operands("h", "tap", rank - 2) }} : "memory");
}

INLINE void tma_im2col_multicast_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], const u16 (&tap)[{{ rank - 2 }}], u16 blocks) {
  asm volatile("{{ load }}.im2col.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {{ slots(4, rank) }}], [%2], {{ slots(4 + rank, rank - 2) }}, %3;"
               :: {{ common }}, "h"(blocks){{ operands("r", "at", rank) }}{{ operands("h", "tap", rank - 2) }} : "memory");
}
{% endif %}
{% endfor %}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but the last PENDING groups of stores have read their shared memory.
template <int PENDING> INLINE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); }
{% for name, flag in (("store_matrices", ""), ("store_matrices_transposed", ".trans")) %}

// Four 8x8 matrices of 16-bit elements; lanes 8i to 8i + 7 give the rows of the i-th.
INLINE void {{ name }}(int row, Vec<u32, 4> x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4{{ flag }}.shared.b16 [%0], { %1, %2, %3, %4 };"
               :: "r"(shared_address(row)), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}
{% endfor %}

INLINE void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Stops the compiler from moving work on a register across the asynchronous instructions around it.
INLINE void pin(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
INLINE void pin(s32& x) { asm volatile("" : "+r"(x) :: "memory"); }
INLINE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }

template <int COUNT> INLINE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

template <int COUNT> INLINE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
