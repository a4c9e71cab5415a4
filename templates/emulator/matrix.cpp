// ldmatrix, stmatrix, the warp-wide matrix instructions and wgmma. Each instruction rounds its sums once.
#include <algorithm>
#include <cmath>

#include "numbers.h"

namespace emu {

namespace {

constexpr int MAX_K = 64, MAX_N = 256;

struct Matrices {
  unsigned* words;
  uint16_t* row;
  bool transposed;
};

uint16_t& element(Warp& warp, int matrix, int row, int column) { return static_cast<Matrices*>(warp.operands[8 * matrix + row])->row[column]; }

// d[m][n] += a[m][k] * b[k][n], for m and n that are multiples of 4 and 8. Most of the emulator's time is spent here.
#if defined(__x86_64__) && defined(__GLIBC__)
__attribute__((target_clones("avx2", "default")))
#endif
void multiply(double* d, const double* a, const double* b, int m, int n, int k) {
  typedef double Four __attribute__((vector_size(32), aligned(8)));
  for (int column = 0; column < n; column += 8)
    for (int row = 0; row < m; row += 4) {
      Four sums[4][2];
      for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] = reinterpret_cast<Four*>(d + (row + i / 2) * n + column)[i % 2];
      for (int step = 0; step < k; ++step)
        for (int i = 0; i < 8; ++i)
          sums[i / 2][i % 2] += a[(row + i / 2) * k + step] * reinterpret_cast<const Four*>(b + step * n + column)[i % 2];
      for (int i = 0; i < 8; ++i) reinterpret_cast<Four*>(d + (row + i / 2) * n + column)[i % 2] = sums[i / 2][i % 2];
    }
}

// Where each lane's elements lie in a matrix whose element (row, column) is at row * row_step + column * column_step.
const short* places(const Fragment& fragment, int row_step, int column_step) {
  for (int& i = fragment.known_places; i < launch.lanes * fragment.count; ++i) {
    const int lane = i / fragment.count, e = i % fragment.count;
    fragment.places[i] = fragment.row(lane, e) * row_step + fragment.column(lane, e) * column_step;
  }
  return fragment.places;
}

struct MmaOperands {
  const MatrixShape* shape;
  const void* registers[3];  // a, b and d
};

void spread(const Warp& warp, int operand, const Fragment& fragment, const short* place, double* matrix) {
  with_decoder(fragment.format, [&](auto element) {
    for (int lane = 0; lane < warp.size; ++lane) {
      const void* const registers = static_cast<MmaOperands*>(warp.operands[lane])->registers[operand];
      for (int e = 0; e < fragment.count; ++e) matrix[*place++] = element(registers, e);
    }
  });
}

void flush_subnormals(const Format& format, double* matrix, int count) {
  const double least_normal = std::ldexp(1.0, 1 - format.exponent_bias);
  for (double* x = matrix; x < matrix + count; ++x)
    if (std::fabs(*x) < least_normal) *x *= 0;
}

template <class T> void gather(const Warp& warp, const Fragment& fragment, const short* place, const double* matrix) {
  for (int lane = 0; lane < warp.size; ++lane) {
    T* const registers = static_cast<T*>(const_cast<void*>(static_cast<MmaOperands*>(warp.operands[lane])->registers[2]));
    for (int e = 0; e < fragment.count; ++e) registers[e] = rounded<T>(matrix[*place++]);
  }
}

// Reads rows `first` to `first + rows` of a wgmma operand through its descriptor, 16 bytes at a time.
void read_operand(uint64_t descriptor, const Format& format, bool transposed, int first, int rows, double* matrix, int row_step, int k_step) {
  const int start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
  const int swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, width = swizzle ? swizzle : 16, width_bits = __builtin_ctz(width);
  const int bytes = format.bits / 8, per_chunk = 16 / bytes, k = 32 / bytes, element_step = transposed ? row_step : k_step;
  if (transposed && !swizzle) fail("the emulator does not model a transposed wgmma operand with no swizzle");
  with_decoder(format, [&](auto element) {
    for (int row = first; row < first + rows; row += transposed ? per_chunk : 1)
      for (int step = 0; step < k; step += transposed ? 1 : per_chunk) {
        const unsigned along = (transposed ? row : step) * bytes, across = transposed ? step : row;
        const int at = start + across / 8 * stride + across % 8 * width + (along >> width_bits) * leading + (along & (width - 1));
        const char* const chunk = async_shared(*current->block, swizzled(at, swizzle), 16);
        double* const to = matrix + (row - first) * row_step + step * k_step;
        for (int i = 0; i < per_chunk; ++i) to[i * element_step] = element(chunk, i);
      }
  });
}

// Calls `visit(register, element)` for the registers of a warp's lanes and their places in its 16 by n sums.
template <class T, class Visit> void for_each_sum(const Wgmma& op, double* d, Visit visit) {
  const int n = op.shape->n;
  for (int lane = 0; lane < 32; ++lane) {
    T* registers = static_cast<T*>(op.d[lane]);
    for (double *at = d + lane / 4 * n + lane % 4 * 2, *end = at + n; at < end; at += 8, registers += 4)
      for (int i = 0; i < 4; ++i) visit(registers[i], at[i / 2 * 8 * n + i % 2]);
  }
}

// A warp computes its own 16 of the 64 rows.
template <class T> void execute(const Wgmma& op) {
  static double a[16 * MAX_K], b[MAX_K * MAX_N], d[16 * MAX_N];
  const WarpgroupShape& shape = *op.shape;
  const int n = shape.n, k = 256 / shape.a.bits, per_word = k / 8;
  if (op.a_words[0])
    with_decoder(shape.a, [&](auto element) {
      for (int lane = 0; lane < 32; ++lane)
        for (int j = 0; j < 4; ++j)
          for (int i = 0; i < per_word; ++i)
            a[(lane / 4 + j % 2 * 8) * k + lane % 4 * per_word + j / 2 * (k / 2) + i] = element(op.a_words[lane] + j, i);
    });
  else
    read_operand(op.a, shape.a, shape.a_transposed, current->index / 32 % 4 * 16, 16, a, k, 1);
  read_operand(op.b, shape.b, shape.b_transposed, 0, n, b, 1, n);
  if (op.add) for_each_sum<T>(op, d, [](T held, double& sum) { sum = held; });
  else std::fill(d, d + 16 * n, 0.0);
  multiply(d, a, b, 16, n, k);
  for_each_sum<T>(op, d, [](T& held, double sum) { held = rounded<T>(sum); });
}

}  // namespace

void load_matrices(unsigned* words, int row, bool transposed) {
  Matrices mine = {words, static_cast<uint16_t*>(shared(row, 16, 16, false)), transposed};
  collective("ldmatrix", &mine, [](Warp& warp) {
    for (int lane = 0; lane < 32; ++lane) {
      const Matrices& to = *static_cast<Matrices*>(warp.operands[lane]);
      const int row = lane / 4, column = lane % 4 * 2;
      for (int i = 0; i < 4; ++i)
        to.words[i] = to.transposed ? element(warp, i, column, row) | unsigned(element(warp, i, column + 1, row)) << 16
                                    : element(warp, i, row, column) | unsigned(element(warp, i, row, column + 1)) << 16;
    }
  });
}

void store_matrices(const unsigned* words, int row, bool transposed) {
  Matrices mine = {const_cast<unsigned*>(words), static_cast<uint16_t*>(shared(row, 16, 16, true)), transposed};
  collective("stmatrix", &mine, [](Warp& warp) {
    for (int lane = 0; lane < 32; ++lane) {
      const Matrices& from = *static_cast<Matrices*>(warp.operands[lane]);
      for (int i = 0; i < 8; ++i) {
        const int row = lane / 4, column = lane % 4 * 2 + i % 2;
        (from.transposed ? element(warp, i / 2, column, row) : element(warp, i / 2, row, column)) = from.words[i / 2] >> i % 2 * 16;
      }
    }
  });
}

void mma(const MatrixShape& shape, void* d, const void* a, const void* b) {
  MmaOperands mine = {&shape, {a, b, d}};
  collective("a matrix instruction", &mine, [](Warp& warp) {
    static double a[32 * MAX_K], b[MAX_K * 32], d[32 * 32];
    if (warp.size != launch.lanes) fail("a matrix instruction needs a whole warp");
    const MatrixShape& shape = *static_cast<MmaOperands*>(warp.operands[0])->shape;
    const short* const sums = places(shape.d, shape.n, 1);
    spread(warp, 0, shape.a, places(shape.a, shape.k, 1), a);
    spread(warp, 1, shape.b, places(shape.b, 1, shape.n), b);
    spread(warp, 2, shape.d, sums, d);
    const Format& sum = shape.d.format;
    if (shape.flushes) {
      flush_subnormals(shape.a.format, a, shape.m * shape.k);
      flush_subnormals(shape.b.format, b, shape.k * shape.n);
      flush_subnormals(sum, d, shape.m * shape.n);
    }
    multiply(d, a, b, shape.m, shape.n, shape.k);
    if (shape.flushes) flush_subnormals(sum, d, shape.m * shape.n);
    (sum.kind != Kind::Float ? gather<int32_t> : sum.bits == 64 ? gather<double> : gather<float>)(warp, shape.d, sums, d);
  });
}

void wgmma(const WarpgroupShape& shape, void* d, const unsigned* a_words, unsigned long long a, unsigned long long b, bool add) {
  struct Operands { const WarpgroupShape* shape; void* d; const unsigned* a_words; uint64_t a, b; bool add; } mine = {&shape, d, a_words, a, b, add};
  collective("wgmma", &mine, [](Warp& warp) {
    if (!warp.wgmma_fenced) fail("a wgmma has no wgmma.fence before it");
    const Operands& first = *static_cast<Operands*>(warp.operands[0]);
    Wgmma op = {first.shape, {}, {}, first.a, first.b, first.add, warp.wgmma_groups};
    for (int lane = 0; lane < 32; ++lane) {
      const Operands& from = *static_cast<Operands*>(warp.operands[lane]);
      if (from.a != op.a || from.b != op.b || from.add != op.add) fail("divergence: the lanes of a warp give wgmma different descriptors");
      op.d[lane] = from.d, op.a_words[lane] = from.a_words;
    }
    warp.wgmmas.push_back(op);
  });
}

void wgmma_fence() { collective("wgmma.fence", nullptr, [](Warp& warp) { warp.wgmma_fenced = true; }); }

void wgmma_commit() { collective("wgmma.commit_group", nullptr, [](Warp& warp) { ++warp.wgmma_groups; }); }

void wgmma_wait(int pending) {
  collective("wgmma.wait_group", &pending, [](Warp& warp) {
    // Whoever has been told too early that these operands are free now gets to overwrite them.
    let_others_run();
    const int finished = warp.wgmma_groups - *static_cast<int*>(warp.operands[0]);
    for (; !warp.wgmmas.empty() && warp.wgmmas.front().group < finished; warp.wgmmas.pop_front()) {
      const Wgmma& op = warp.wgmmas.front();
      op.shape->d.kind == Kind::Float ? execute<float>(op) : execute<int32_t>(op);
    }
    if (warp.wgmmas.empty()) warp.wgmma_fenced = false;
  });
}

}  // namespace emu
