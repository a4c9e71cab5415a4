// x - y, of x as it was rounded. Fused with a product that made x, the largest of a row less itself would not be 0.
INLINE f32 unfused_difference(f32 x, f32 y) { return __fsub_rn(x, y); }
INLINE f64 unfused_difference(f64 x, f64 y) { return __dsub_rn(x, y); }
