// How matrix instructions read and write the numbers in registers and shared memory.
#pragma once

#include <type_traits>

#include "machine.h"

namespace emu {

template <class To, class From> To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Of a float of 8 or 16 bits, by its code.
const float* every_value(const Format& format);

// Calls `use(element)`, where `element(array, i)` is the value of the i-th element of an array in this format.
template <class Use> void with_decoder(const Format& format, Use use) {
  const auto as = [&](auto type, auto convert) {
    use([convert](const void* array, int i) -> double { return convert(static_cast<const decltype(type)*>(array)[i]); });
  };
  const auto same = [](auto x) { return x; };
  if (format.kind != Kind::Float) {
    if (format.bits == 32) return as(int32_t(), same);
    return format.kind == Kind::Signed ? as(int8_t(), same) : as(uint8_t(), same);
  }
  if (format.bits == 64) return as(double(), same);
  // Matrix instructions ignore the bits of an f32 that tf32 lacks.
  if (format.bits == 32) return as(uint32_t(), [kept = ~0u << (23 - format.mantissa_bits)](uint32_t x) { return bit_cast<float>(x & kept); });
  const auto look_up = [table = every_value(format)](unsigned x) { return table[x]; };
  return format.bits == 16 ? as(uint16_t(), look_up) : as(uint8_t(), look_up);
}

// Integer sums wrap.
template <class T> T rounded(double sum) { return T(std::conditional_t<std::is_integral_v<T>, int64_t, double>(sum)); }

}  // namespace emu
