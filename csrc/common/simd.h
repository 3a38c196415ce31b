// Vectors of the native width, through the GCC and Clang vector extensions.
#pragma once

#define BK_INLINE inline __attribute__((always_inline))
#define BK_UNROLL _Pragma("GCC unroll 16")

namespace bk::BK_ISA {

constexpr int kLanes = BK_LANES;
constexpr int kRegisters = BK_REGISTERS;
constexpr float kInf = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t UVec __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
BK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Unlike memcpy, access through these types tells the compiler which other data is untouched.
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t LooseIVec __attribute__((vector_size(4 * kLanes), aligned(4)));

BK_INLINE Vec load(const float* p) { return *reinterpret_cast<const LooseVec*>(p); }
BK_INLINE IVec load(const int32_t* p) { return *reinterpret_cast<const LooseIVec*>(p); }
BK_INLINE void store(float* p, Vec x) { *reinterpret_cast<LooseVec*>(p) = x; }
BK_INLINE void store(int32_t* p, IVec x) { *reinterpret_cast<LooseIVec*>(p) = x; }
BK_INLINE Vec splat(float x) { return x - Vec{}; }

// 0, 1, 2, ...
BK_INLINE IVec iota() {
  IVec x{};
  BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane;
  return x;
}

// The larger of each pair, and b where either is NaN.
BK_INLINE Vec max(Vec a, Vec b) {
#if defined(BK_AVX2)
  return _mm256_max_ps(a, b);  // GCC makes a compare and a blend of the line below
#else
  return a > b ? a : b;
#endif
}

// The smaller of each pair, and b where either is NaN.
BK_INLINE Vec min(Vec a, Vec b) {
#if defined(BK_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Lane l of the result is lane Pick::of(l) of a and b laid end to end.
template <class Pick, int... Lane>
BK_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::of(Lane)...);
#else
  return __builtin_shuffle(a, b, IVec{Pick::of(Lane)...});
#endif
}

template <class Pick>
BK_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Bit>
struct Partner {
  static constexpr int of(int lane) { return lane ^ Bit; }
};

template <int Bit = kLanes / 2>
BK_INLINE float reduce_sum(Vec x) {
  if constexpr (Bit == 0) return x[0];
  else return reduce_sum<Bit / 2>(x + shuffle<Partner<Bit>>(x, x));
}

template <int Bit = kLanes / 2>
BK_INLINE float reduce_max(Vec x) {
  if constexpr (Bit == 0) return x[0];
  else return reduce_max<Bit / 2>(max(x, shuffle<Partner<Bit>>(x, x)));
}

// The two halves of exchanging Bit-sized groups of lanes between a pair of vectors.
template <int Bit>
struct LowGroups {
  static constexpr int of(int lane) { return lane & Bit ? kLanes + lane - Bit : lane; }
};
template <int Bit>
struct HighGroups {
  static constexpr int of(int lane) { return lane & Bit ? kLanes + lane : lane + Bit; }
};

// Transposes kLanes vectors in place.
template <int Bit = kLanes / 2>
BK_INLINE void transpose(Vec* rows) {
  if constexpr (Bit > 0) {
    BK_UNROLL for (int r = 0; r < kLanes; ++r) {
      if (r & Bit) continue;
      const Vec a = rows[r], b = rows[r + Bit];
      rows[r] = shuffle<LowGroups<Bit>>(a, b);
      rows[r + Bit] = shuffle<HighGroups<Bit>>(a, b);
    }
    transpose<Bit / 2>(rows);
  }
}

// to[c][r] = from[r][c], where both sizes are multiples of kLanes.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t cols,
                      float* to, int64_t to_stride) {
  for (int64_t r = 0; r < rows; r += kLanes)
    for (int64_t c = 0; c < cols; c += kLanes) {
      Vec tile[kLanes];
      BK_UNROLL for (int l = 0; l < kLanes; ++l) tile[l] = load(from + (r + l) * from_stride + c);
      transpose(tile);
      BK_UNROLL for (int l = 0; l < kLanes; ++l) store(to + (c + l) * to_stride + r, tile[l]);
    }
}

// e^x for x <= 88, to 2e-7 + 2e-8 |x| relative. Exactly 1 at 0 and 0 below -87.7; keeps NaN.
// The N vectors advance step by step together, which hides each step's latency.
template <int N>
BK_INLINE void exp_in_place(Vec (&x)[N]) {
  constexpr float kLog2e = 1.44269504f;
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr float kRound = 12582912.f + 127.f;
  // A minimax fit of 2^f on [-1/2, 1/2], highest power first.
  constexpr float kFit[] = {0.00132647273f, 0.00967151277f, 0.0555073374f,
                            0.240222421f, 0.693146978f, 1.f};
  Vec rounded[N], f[N];
  BK_UNROLL for (int i = 0; i < N; ++i) x[i] = max(splat(-88.f), x[i]);
  BK_UNROLL for (int i = 0; i < N; ++i) rounded[i] = x[i] * kLog2e + kRound;
  BK_UNROLL for (int i = 0; i < N; ++i) f[i] = x[i] * kLog2e - (rounded[i] - kRound);
  BK_UNROLL for (int i = 0; i < N; ++i) x[i] = f[i] * kFit[0] + kFit[1];
  BK_UNROLL for (int term = 2; term < 6; ++term)
    BK_UNROLL for (int i = 0; i < N; ++i) {
      x[i] = x[i] * f[i] + kFit[term];
#if defined(BK_AVX2)
      if (N > 1) asm volatile("" : "+x"(x[i]));  // or GCC finishes one vector before the next
#endif
    }
  BK_UNROLL for (int i = 0; i < N; ++i) x[i] *= bit_cast<Vec>(bit_cast<UVec>(rounded[i]) << 23);
}

BK_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp_in_place(one);
  return one[0];
}

}  // namespace bk::BK_ISA
