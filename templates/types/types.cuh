{% if dialect == "cpu" %}
#define INLINE static inline
#define METHOD inline
#define UNROLL
#define NO_UNROLL
{% else %}
{% if dialect == "hip" %}
#ifndef __shared__  // hipRTC and hipcc have it already
#define __shared__ __attribute__((shared))
#endif
{% endif %}
{% set inline = "__device__ __forceinline__" if dialect == "cuda" else "__attribute__((device, always_inline)) inline" %}
#define INLINE {{ inline }}
#define METHOD {{ inline }}
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
{% endif %}

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s32 = int;
using s64 = long long;
using f32 = float;
using f64 = double;

using s4 = s8;  // in a register; memory holds two to a byte

using u4 = u8;  // in a register; memory holds two to a byte

enum class f4e2m1 : u8 {};  // in a register; memory holds two to a byte

enum class f8e8m0 : u8 {};
{% for dtype in narrow_floats %}

enum class {{ dtype }} : u{{ dtype.bits }} {};
{% endfor %}

template <class To, class From> INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  {{ "memcpy" if dialect == "cuda" else "__builtin_memcpy" }}(&to, &from, sizeof(To));
  return to;
}

// What N elements are kept in: themselves, or words that hold several, so that they move with no repacking.
template <class T, int N, int BYTES = sizeof(T) < 4 ? sizeof(T) * N : 0> struct WordOf { using Type = u32; };
template <class T, int N> struct WordOf<T, N, 0> { using Type = T; };
template <class T, int N> struct WordOf<T, N, 1> { using Type = u8; };
template <class T, int N> struct WordOf<T, N, 2> { using Type = u16; };

// N elements, a power of two, aligned for the widest access. `set` expects a zeroed vector.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  using Word = typename WordOf<T, N>::Type;
  static constexpr int BITS = 8 * sizeof(T), PER_WORD = sizeof(Word) / sizeof(T);
  Word words[N / PER_WORD];
  METHOD T operator[](int i) const {
    if constexpr (BITS >= 32) return words[i];
    else return T(words[i / PER_WORD] >> i % PER_WORD * BITS & (1u << BITS) - 1);
  }
  METHOD void set(int i, T value) {
    if constexpr (BITS >= 32) words[i] = value;
    else words[i / PER_WORD] |= (u32(value) & (1u << BITS) - 1) << i % PER_WORD * BITS;
  }
};

struct alignas(64) TensorMap { u64 opaque[16]; };
