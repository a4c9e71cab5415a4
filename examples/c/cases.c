#include "cases.h"

#include <math.h>
#include <stdio.h>

#define AT(tensor, index) decode(c->format, host[tensor][index])
#define NAME(c, ...) snprintf(c.name, sizeof c.name, __VA_ARGS__)

double decode(Format format, uint16_t bits) {
  const int mantissa_bits = format == F16 ? 10 : 7, bias = format == F16 ? 15 : 127;
  const int exponent = (bits & 0x7fff) >> mantissa_bits, mantissa = bits & ((1 << mantissa_bits) - 1);
  if (exponent == 2 * bias + 1) return NAN;
  const double size = exponent ? ldexp(mantissa + (1 << mantissa_bits), exponent) : ldexp(mantissa, 1);
  return ldexp(bits >> 15 ? -size : size, -bias - mantissa_bits);
}

static kernels_status call_ffn_up(const Case* c, void* const* p, void* workspace, cudaStream_t stream) {
  const int64_t m = c->size[0], n = c->size[1], k = c->size[2];
  return kernels_ffn_up(p[0], p[1], p[2], p[3], m, k, n, workspace, c->workspace_bytes, stream);
}

static double expect_ffn_up(const Case* c, uint16_t* const* host, int64_t element) {
  const int64_t n = c->size[1], k = c->size[2], row = element / n, column = element % n;
  double v = AT(2, column);
  for (int64_t i = 0; i < k; ++i) v += AT(0, row * k + i) * AT(1, column * k + i);
  return 0.5 * v * (1 + tanh(sqrt(2 / M_PI) * (v + 0.044715 * v * v * v)));
}

Case ffn_up(int64_t m, int64_t n, int64_t k) {
  Case c = {"", BF16, {m, n, k}, 4, {{m * k, 1}, {n * k, -3}, {n, 0}, {m * n, 0}}, 0, call_ffn_up, expect_ffn_up};
  NAME(c, "ffn_up[m=%ld,n=%ld,k=%ld]", m, n, k);
  check_status(kernels_ffn_up_workspace_size(m, k, n, &c.workspace_bytes));
  return c;
}

/* n, h, w, g, c, k, r, s; then for each axis its stride, dilation and padding before and after. */
#define CONV_SIZES(n, side, channels, stride) n, side, side, 1, channels, channels, 3, 3, stride, 1, 1, 1, stride, 1, 1, 1

static kernels_status call_conv(const Case* c, void* const* p, void* workspace, cudaStream_t stream) {
  return kernels_conv_bias_clamp_f16(p[0], p[1], p[2], p[3], CONV_SIZES(c->size[0], c->size[1], c->size[2], c->size[3]),
                                     0.0f, 6.0f, workspace, c->workspace_bytes, stream);
}

static double expect_conv(const Case* c, uint16_t* const* host, int64_t element) {
  const int64_t side = c->size[1], channels = c->size[2], stride = c->size[3], out = c->size[4];
  const int64_t k = element % channels, pixel = element / channels, image = pixel / out / out;
  double v = AT(2, k);
  for (int tap = 0; tap < 9; ++tap) {
    const int64_t h = pixel / out % out * stride + tap / 3 - 1, w = pixel % out * stride + tap % 3 - 1;
    if (h < 0 || h >= side || w < 0 || w >= side) continue;
    for (int64_t i = 0; i < channels; ++i)
      v += AT(0, ((image * side + h) * side + w) * channels + i) * AT(1, (k * 9 + tap) * channels + i);
  }
  return fmin(fmax(v, 0), 6);
}

Case conv_bias_clamp(int64_t n, int64_t side, int64_t channels, int64_t stride) {
  const int64_t out = (side - 1) / stride + 1;
  Case c = {"", F16, {n, side, channels, stride, out}, 4,
            {{n * side * side * channels, 1}, {channels * 9 * channels, -2}, {channels, 0}, {n * out * out * channels, 0}},
            0, call_conv, expect_conv};
  const int length = NAME(c, "conv_bias_clamp_f16[n=%ld,h=%ld,w=%ld,g=1,c=%ld,k=%ld,r=3,s=3", n, side, side, channels, channels);
  snprintf(c.name + length, sizeof c.name - length, stride == 1 ? "]" : ",stride=%ld]", stride);
  check_status(kernels_conv_bias_clamp_f16_workspace_size(CONV_SIZES(n, side, channels, stride), &c.workspace_bytes));
  return c;
}

static kernels_status call_split_heads(const Case* c, void* const* p, void* workspace, cudaStream_t stream) {
  const int64_t* s = c->size;
  return kernels_split_heads(p[0], p[1], s[0], s[1], s[2], s[3], workspace, c->workspace_bytes, stream);
}

static double expect_split_heads(const Case* c, uint16_t* const* host, int64_t element) {
  const int64_t s = c->size[1], h = c->size[2], d = c->size[3], row = element / d;
  return AT(0, ((row / s / h * s + row % s) * h + row / s % h) * d + element % d);
}

Case split_heads(int64_t b, int64_t s, int64_t h, int64_t d) {
  const int64_t all = b * s * h * d;
  Case c = {"", BF16, {b, s, h, d}, 2, {{all, 1}, {all, 0}}, 0, call_split_heads, expect_split_heads};
  NAME(c, "split_heads[b=%ld,s=%ld,h=%ld,d=%ld]", b, s, h, d);
  check_status(kernels_split_heads_workspace_size(b, s, h, d, &c.workspace_bytes));
  return c;
}

static kernels_status call_attention(const Case* c, void* const* p, void* workspace, cudaStream_t stream) {
  const int64_t* s = c->size;
  return kernels_attention_weights(p[0], p[1], p[2], s[0], s[1], s[2], workspace, c->workspace_bytes, stream);
}

static double expect_attention(const Case* c, uint16_t* const* host, int64_t element) {
  const int64_t plane = c->size[1] * c->size[2], first = element - element % c->size[2];
  double sum = 0;
  for (int64_t i = first; i < first + c->size[2]; ++i) sum += exp(AT(0, i) * 0.125 + AT(1, i % plane));
  return exp(AT(0, element) * 0.125 + AT(1, element % plane)) / sum;
}

Case attention_weights(int64_t b, int64_t i, int64_t j) {
  Case c = {"", F16, {b, i, j}, 3, {{b * i * j, 3}, {i * j, 1}, {b * i * j, 0}}, 0, call_attention, expect_attention};
  NAME(c, "attention_weights[b=%ld,i=%ld,j=%ld]", b, i, j);
  check_status(kernels_attention_weights_workspace_size(b, i, j, &c.workspace_bytes));
  return c;
}

static kernels_status call_rms_norm(const Case* c, void* const* p, void* workspace, cudaStream_t stream) {
  return kernels_rms_norm(p[0], p[1], p[2], c->size[0], c->size[1], 1e-6f, workspace, c->workspace_bytes, stream);
}

static double expect_rms_norm(const Case* c, uint16_t* const* host, int64_t element) {
  const int64_t d = c->size[1], first = element - element % d;
  double squares = 0;
  for (int64_t i = first; i < first + d; ++i) squares += AT(0, i) * AT(0, i);
  return AT(0, element) / sqrt(squares / d + 1e-6) * AT(1, element % d);
}

Case rms_norm(int64_t t, int64_t d) {
  Case c = {"", BF16, {t, d}, 3, {{t * d, 1}, {d, 1}, {t * d, 0}}, 0, call_rms_norm, expect_rms_norm};
  NAME(c, "rms_norm[t=%ld,d=%ld]", t, d);
  check_status(kernels_rms_norm_workspace_size(t, d, &c.workspace_bytes));
  return c;
}
