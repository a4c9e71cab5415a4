// Within 2 ulp. Subnormal results are 0.
INLINE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A bit for each of the first 32 lanes.
INLINE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

INLINE u32 even_bytes_first(u32 x) { return __byte_perm(x, 0, 0x3120); }
{% for dtype in narrow_floats if dtype.bits == 8 and target.converts(dtype) %}

// Two at once, as f16.
INLINE u32 halves_of_{{ dtype }}(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.{{ ptx_types[dtype] }}x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
{% endfor %}
