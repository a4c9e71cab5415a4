{% for name in ("cluster_arrive", "cluster_wait", "async_proxy_fence", "tma_store_commit", "wgmma_fence", "wgmma_commit") %}
INLINE void {{ name }}() { emu::{{ name }}(); }

{% endfor %}
INLINE void cluster_arrive_relaxed() { emu::cluster_arrive(false); }

INLINE bool is_leader() { return thread_index() % 32 == 0; }

template <class T, int N> INLINE Vec<T, N> load_cluster(int at, int rank) {
  return *static_cast<const Vec<T, N>*>(emu::remote_shared(at, sizeof(Vec<T, N>), alignof(Vec<T, N>), rank));
}

INLINE void barrier_init(int barrier, int arrivals) { emu::mbarrier_init(barrier, arrivals); }

INLINE void barrier_init_fence() {}

INLINE void barrier_wait(int barrier, int parity) { emu::mbarrier_wait(barrier, parity); }

INLINE void barrier_arrive(int barrier) { emu::mbarrier_arrive(barrier, -1, 0); }

INLINE void barrier_arrive_at(int barrier, int rank) { emu::mbarrier_arrive(barrier, rank, 0); }

INLINE void barrier_arrive_expecting(int barrier, int bytes) { emu::mbarrier_arrive(barrier, -1, bytes); }

INLINE void send_cluster(int at, Vec<u32, 4> x, int barrier, int rank) { emu::send_cluster(at, x.words, barrier, rank); }

INLINE void tma_prefetch_map(const TensorMap&) {}
{% for rank in range(1, 6) %}

INLINE void tma_load_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}]) {
  emu::tma_load(to, &map, barrier, at, {{ rank }}, nullptr, 0);
}

INLINE void tma_prefetch_{{ rank }}d(const TensorMap& map, const int (&at)[{{ rank }}]) { emu::tma_prefetch(&map, at, {{ rank }}); }

INLINE void tma_multicast_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], u16 blocks) {
  emu::tma_load(to, &map, barrier, at, {{ rank }}, nullptr, blocks);
}

INLINE void tma_store_{{ rank }}d(const TensorMap& map, int from, const int (&at)[{{ rank }}], bool evict_first = false) { emu::tma_store(&map, from, at, {{ rank }}); }
{% if rank >= 3 %}

INLINE void tma_im2col_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], const u16 (&tap)[{{ rank - 2 }}]) {
  emu::tma_load(to, &map, barrier, at, {{ rank }}, tap, 0);
}

INLINE void tma_im2col_multicast_{{ rank }}d(int to, const TensorMap& map, int barrier, const int (&at)[{{ rank }}], const u16 (&tap)[{{ rank - 2 }}], u16 blocks) {
  emu::tma_load(to, &map, barrier, at, {{ rank }}, tap, blocks);
}
{% endif %}
{% endfor %}

template <int PENDING> INLINE void tma_store_wait() { emu::tma_store_wait(PENDING); }

INLINE void store_matrices(int row, Vec<u32, 4> x) { emu::store_matrices(x.words, row, false); }

INLINE void store_matrices_transposed(int row, Vec<u32, 4> x) { emu::store_matrices(x.words, row, true); }

template <int PENDING> INLINE void wgmma_wait() { emu::wgmma_wait(PENDING); }

template <class T> INLINE void pin(T&) {}

template <int COUNT> INLINE void release_registers() { emu::set_registers(COUNT); }

template <int COUNT> INLINE void claim_registers() { emu::set_registers(COUNT); }

INLINE void prefetch_to_l2(const void* at) { load<1>(static_cast<const u8*>(at)); }
