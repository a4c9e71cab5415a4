// Within 2 ulp. Subnormal results are 0.
INLINE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A bit for each of the first 32 lanes.
INLINE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

INLINE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
