// Conversions for any row of the dtype table.
#include <cmath>

#include "machine.h"

namespace emu {

namespace {

template <class To, class From> To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

double power_of_two(int exponent) { return bit_cast<double>(uint64_t(exponent + 1023) << 52); }

// The FNUZ formats are those whose bias is one more than IEEE's. Their NaN has the code of -0.
bool has_unsigned_zero(const Format& format) { return format.exponent_bias == 1 << (format.bits - format.mantissa_bits - 2); }

template <class T, class Convert> void decode_as(const void* from, int first, int count, double* to, Convert convert) {
  for (int i = 0; i < count; ++i) to[i] = convert(static_cast<const T*>(from)[first + i]);
}

}  // namespace

float widen(const Format& format, unsigned bits) {
  const unsigned sign = 1u << (format.bits - 1), one = 1u << format.mantissa_bits;
  if (bits == sign && has_unsigned_zero(format)) return NAN;
  const int exponent = (bits & (sign - 1)) >> format.mantissa_bits, fraction = bits & (one - 1);
  double value = (exponent ? one + fraction : 2 * fraction) * power_of_two(exponent - format.exponent_bias - format.mantissa_bits);
  if (value > format.largest) value = fraction ? NAN : INFINITY;
  return bits & sign ? -value : value;
}

unsigned narrow(const Format& format, float value) {
  const unsigned sign = 1u << (format.bits - 1);
  if (value != value) return has_unsigned_zero(format) ? sign : sign - 1;
  // One step past the largest value is infinity's code.
  const double size = std::fmin(std::fabs(value), format.saturates ? format.largest : power_of_two(format.exponent_bias + 1));
  const int exponent = std::max(int(bit_cast<uint64_t>(size) >> 52) - 1023, 1 - format.exponent_bias);
  const unsigned steps = std::lrint(size * power_of_two(format.mantissa_bits - exponent));
  const unsigned code = ((exponent + format.exponent_bias - 1) << format.mantissa_bits) + steps;
  return std::signbit(value) && (code || !has_unsigned_zero(format)) ? sign | code : code;
}

// To nearest, ties away from zero.
float round_to_tf32(float value) { return value != value ? value : bit_cast<float>((bit_cast<uint32_t>(value) + 0x1000) & ~0x1FFFu); }

void decode(const Format& format, const void* from, int first, int count, double* to) {
  const auto same = [](auto x) { return double(x); };
  const auto narrow_float = [&](unsigned bits) { return widen(format, bits); };
  // Matrix instructions ignore the bits of an f32 that tf32 lacks.
  const auto single = [&](uint32_t bits) { return bit_cast<float>(bits & ~0u << (23 - format.mantissa_bits)); };
  if (format.kind == Kind::Float) {
    if (format.bits == 64) return decode_as<double>(from, first, count, to, same);
    if (format.bits == 32) return decode_as<uint32_t>(from, first, count, to, single);
    if (format.bits == 16) return decode_as<uint16_t>(from, first, count, to, narrow_float);
    return decode_as<uint8_t>(from, first, count, to, narrow_float);
  }
  if (format.bits == 32) return decode_as<int32_t>(from, first, count, to, same);
  if (format.kind == Kind::Signed) return decode_as<int8_t>(from, first, count, to, same);
  decode_as<uint8_t>(from, first, count, to, same);
}

void encode(const Format& format, void* to, int index, double value) {
  if (format.kind != Kind::Float) static_cast<uint32_t*>(to)[index] = uint32_t(int64_t(value));
  else if (format.bits == 64) static_cast<double*>(to)[index] = value;
  else static_cast<float*>(to)[index] = value;
}

}  // namespace emu
