// Within 2 ulp. Subnormal results are 0.
INLINE f32 power_of_two(f32 x) { return __builtin_amdgcn_exp2f(x); }

// A bit for each of the first 32 lanes.
INLINE u32 lanes_where(bool holds) { return u32(__builtin_amdgcn_ballot_w{{ target.lanes }}(holds)); }

INLINE int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
