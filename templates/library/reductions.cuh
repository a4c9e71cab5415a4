template <class T> INLINE T op_difference(T x, T y) { return unfused_difference(x, y); }

template <class T> INLINE T op_fast_exp(T x) { return fast_exp(x); }

template <class T> INLINE T op_fast_reciprocal(T x) { return fast_reciprocal(x); }

template <class T> struct Total {
  T value;
  METHOD void add(T x) { value += x; }
  METHOD void merge(Total other) { add(other.value); }
};

// A sum, and what rounding has taken from it. That is exact while the sum is no smaller than a term, as it is under a
// large common offset. `value` is the plain sum, so infinities are not disturbed.
template <class T> struct ExactTotal {
  T value, lost;
  METHOD void add(T x) {
    const T sum = unfused_difference(value, -x);
    lost += unfused_difference(x, sum - value), value = sum;
  }
  METHOD void merge(ExactTotal other) {
    const T sum = value + other.value, taken = sum - value;
    lost = (lost + other.lost) + ((value - (sum - taken)) + (other.value - taken)), value = sum;
  }
};

// For terms of so few digits that one thread's sum of equal ones loses nothing.
template <class T> struct TotalOfParts {
  T value, lost;
  METHOD void add(T x) { value += x; }
  METHOD void merge(TotalOfParts other) {
    ExactTotal<T> sum = {value, lost};
    sum.merge({other.value, other.lost});
    value = sum.value, lost = sum.lost;
  }
};

// (total + lost) / count: a first quotient, corrected by its remainder. T may be too short for the count.
template <class T, class Count> INLINE T op_mean(T total, T lost, Count count) {
  const T rounded = T(count), share = fast_reciprocal(rounded), first = total * share;
  const T rest = math_fma(-first, rounded, total) + math_fma(-first, T(count - s64(rounded)), lost);
  return rest - rest == 0 ? math_fma(rest, share, first) : first;
}
{% for name, better, pick in (("Greatest", ">", "max"), ("Least", "<", "min")) %}
{% for suffix in ("", "Number") %}

template <class T> struct {{ name }}{{ suffix }} {
  T value;
  METHOD void add(T x) { value = op_{{ "f" if suffix }}{{ pick }}(value, x); }
  METHOD void merge({{ name }}{{ suffix }} other) { add(other.value); }
};

// Of equal values the first wins{{ ", and NaN never does" if suffix else ", and NaN beats every number" }}.
template <class T> struct PlaceOf{{ name }}{{ suffix }} {
  T value;
  s32 index;
  METHOD void add(T x, s32 at) {
{% if suffix %}
    const bool wins = x {{ better }} value | x == value & at < index;
{% else %}
    const bool ahead = !(x {{ "<=" if better == ">" else ">=" }} value) & value == value, level = x == value | x != x;
    const bool wins = ahead | level & at < index;
{% endif %}
    value = wins ? x : value, index = wins ? at : index;
  }
  METHOD void merge(PlaceOf{{ name }}{{ suffix }} other) { add(other.value, other.index); }
};
{% endfor %}
{% endfor %}

// Welford's method, on distances from the first element, so that a large common offset costs no digits.
template <class T> struct Moments {
  T count, origin, mean, squares;
  METHOD void add(T x) {
    origin = count == 0 ? x : origin;
    count += 1;
    const T distance = unfused_difference(x, origin), step = distance - mean;
    mean += step * fast_reciprocal(count);
    squares += step * (distance - mean);
  }
  METHOD void merge(Moments other) {
    if (count == 0) *this = other;
    else if (other.count != 0) {
      const T step = (other.origin - origin) + (other.mean - mean), share = other.count * fast_reciprocal(count + other.count);
      squares += other.squares + step * step * (count * share);
      mean += step * share, count += other.count;
    }
  }
};

// The sum of exp(x - peak), rescaled whenever the peak moves. The peak starts finite, so that -inf adds 0.
// NaN takes the peak, which tells it from the NaN that two infinities leave in the total.
template <class T> struct Exponentials {
  T peak, total;
  METHOD void merge(Exponentials other) {
    const T rise = unfused_difference(other.peak, peak), scale = fast_exp(rise > 0 ? -rise : rise);
    total = rise > 0 ? total * scale + other.total : other.total * scale + total;
    peak = maximum(peak, other.peak);
  }
  METHOD void add(T x) { merge({x, 1}); }
};

template <class Fold> struct WordsOf { u32 words[sizeof(Fold) / 4]; };

// Merges the states of COUNT lanes of a warp that lie STEP apart. Each of them gets the result.
template <int COUNT, int STEP, class Fold> INLINE void merge_lanes(Fold& fold) {
  UNROLL for (int mask = STEP; mask < COUNT * STEP; mask *= 2) {
    auto other = bit_cast<WordsOf<Fold>>(fold);
    UNROLL for (int w = 0; w < sizeof(Fold) / 4; ++w) other.words[w] = shuffle_xor(other.words[w], mask);
    fold.merge(bit_cast<Fold>(other));
  }
}
