// All the values that an integer may have lie from `low` to `high`. A test is 0 or 1.
struct Range { s64 low, high; };

INLINE Range exactly(s64 x) { return {x, x}; }

INLINE Range any_value() { return {s64(1ull << 63), s64(~0ull >> 1)}; }

INLINE Range held_in(Range x, s64 low, s64 high) { return x.low >= low && x.high <= high ? x : Range{low, high}; }

INLINE bool has_bits(Range x, int bits) { return x.low > -(1ll << bits) && x.high < 1ll << bits; }

INLINE Range range_least(Range x, Range y) { return {minimum(x.low, y.low), minimum(x.high, y.high)}; }

INLINE Range range_greatest(Range x, Range y) { return {maximum(x.low, y.low), maximum(x.high, y.high)}; }

INLINE Range range_either(Range x, Range y) { return {minimum(x.low, y.low), maximum(x.high, y.high)}; }

INLINE Range range_between(s64 x, s64 y) { return range_either(exactly(x), exactly(y)); }

INLINE Range range_clamped(Range x, Range low, Range high) { return range_least(range_greatest(x, low), high); }

INLINE Range range_choice(Range test, Range x, Range y) { return test.low ? x : test.high ? range_either(x, y) : y; }

INLINE Range range_negated(Range x) { return has_bits(x, 62) ? Range{-x.high, -x.low} : any_value(); }

INLINE Range range_magnitude(Range x) {
  return has_bits(x, 62) ? range_greatest(range_greatest(x, range_negated(x)), exactly(0)) : any_value();
}

INLINE Range range_sum(Range x, Range y) { return has_bits(x, 62) && has_bits(y, 62) ? Range{x.low + y.low, x.high + y.high} : any_value(); }

INLINE Range range_difference(Range x, Range y) { return range_sum(x, range_negated(y)); }

INLINE Range range_product(Range x, Range y) {
  if (!has_bits(x, 31) || !has_bits(y, 31)) return any_value();
  return range_either(range_between(x.low * y.low, x.low * y.high), range_between(x.high * y.low, x.high * y.high));
}

INLINE Range range_quotient(Range x, Range y) {
  if (!has_bits(x, 31) || !has_bits(y, 31) || y.low != y.high) return any_value();
  return range_between(op_floor_divide<s32>(x.low, y.low), op_floor_divide<s32>(x.high, y.low));
}

// Exact inside one period.
INLINE Range range_remainder(Range x, Range y) {
  if (y.low <= 0) return any_value();
  const Range periods = range_quotient(x, y);
  return periods.low == periods.high ? Range{x.low - periods.low * y.low, x.high - periods.low * y.low} : Range{0, y.high - 1};
}

INLINE Range range_shifted(Range x, Range count) {
  return count.low == count.high && is_inside(count.low, 32) ? Range{x.low >> count.low, x.high >> count.low} : any_value();
}

INLINE Range range_opposite(Range x) { return {!x.high, !x.low}; }

INLINE Range range_less(Range x, Range y) { return {x.high < y.low, x.low < y.high}; }

INLINE Range range_at_most(Range x, Range y) { return {x.high <= y.low, x.low <= y.high}; }

INLINE Range range_greater(Range x, Range y) { return range_less(y, x); }

INLINE Range range_at_least(Range x, Range y) { return range_at_most(y, x); }

INLINE Range range_equal(Range x, Range y) { return range_least(range_at_most(x, y), range_at_most(y, x)); }

INLINE Range range_unequal(Range x, Range y) { return range_opposite(range_equal(x, y)); }
