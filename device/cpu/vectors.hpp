// What a strip needs of a kind of vector. The compiler turns the operators into the instructions of the
// function that they are inlined into.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <cstdint>

namespace agentgpu::device {

// `load` gives two neighbouring words of each row as two vectors, and `store` puts them back.
// `bits_of` turns a comparison into a bit for each element. `choose` does the reverse: it takes from `fresh`
// the elements whose bit is set in `bits`, counted from `first_bit`.

// Any processor has these, or the compiler makes up for them.
struct NarrowVectors {
  static constexpr uint32_t kWidth = 2;
  using Signed [[gnu::vector_size(16), gnu::may_alias]] = int64_t;
  using Unsigned [[gnu::vector_size(16), gnu::may_alias]] = uint64_t;
  using Rows = std::array<int64_t*, kWidth>;

  static void load(const Rows& rows, size_t word, Signed& first, Signed& second) {
    first = Signed{rows[0][word], rows[1][word]};
    second = Signed{rows[0][word + 1], rows[1][word + 1]};
  }
  static void store(const Rows& rows, size_t word, const Signed& first, const Signed& second) {
    for (uint32_t i = 0; i < kWidth; ++i) {
      rows[i][word] = first[i];
      rows[i][word + 1] = second[i];
    }
  }
  static uint32_t bits_of(const Signed& holds) { return (holds[0] & 1) | (holds[1] & 2); }
  static void choose(Signed& out, const Signed& fresh, uint32_t bits, uint32_t first_bit) {
    out = Signed((Unsigned{} + bits) << (Unsigned{63, 62} - first_bit)) < 0 ? fresh : out;
  }
};

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): from plain shuffles GCC 12 makes twice the instructions.
inline __m128i* pair_at(int64_t* words) { return reinterpret_cast<__m128i*>(words); }

struct Avx2Vectors {
  static constexpr uint32_t kWidth = 4;
  using Signed [[gnu::vector_size(32), gnu::may_alias]] = int64_t;
  using Unsigned [[gnu::vector_size(32), gnu::may_alias]] = uint64_t;
  using Rows = std::array<int64_t*, kWidth>;

  [[gnu::target("avx2")]] static void load(const Rows& rows, size_t word, Signed& first, Signed& second) {
    const __m256i even = _mm256_loadu2_m128i(pair_at(rows[2] + word), pair_at(rows[0] + word));
    const __m256i odd = _mm256_loadu2_m128i(pair_at(rows[3] + word), pair_at(rows[1] + word));
    first = Signed(_mm256_unpacklo_epi64(even, odd));
    second = Signed(_mm256_unpackhi_epi64(even, odd));
  }
  [[gnu::target("avx2")]] static void store(const Rows& rows, size_t word, const Signed& first,
                                            const Signed& second) {
    const __m256i even = _mm256_unpacklo_epi64(__m256i(first), __m256i(second));
    const __m256i odd = _mm256_unpackhi_epi64(__m256i(first), __m256i(second));
    _mm256_storeu2_m128i(pair_at(rows[2] + word), pair_at(rows[0] + word), even);
    _mm256_storeu2_m128i(pair_at(rows[3] + word), pair_at(rows[1] + word), odd);
  }
  [[gnu::target("avx2")]] static uint32_t bits_of(const Signed& holds) {
    return _mm256_movemask_pd(__m256d(holds));
  }
  [[gnu::target("avx2")]] static void choose(Signed& out, const Signed& fresh, uint32_t bits,
                                             uint32_t first_bit) {
    out = Signed((Unsigned{} + bits) << (Unsigned{63, 62, 61, 60} - first_bit)) < 0 ? fresh : out;
  }
};

struct Avx512Vectors {
  static constexpr uint32_t kWidth = 8;
  using Signed [[gnu::vector_size(64), gnu::may_alias]] = int64_t;
  using Unsigned [[gnu::vector_size(64), gnu::may_alias]] = uint64_t;
  using Rows = std::array<int64_t*, kWidth>;

  [[gnu::target("avx512dq")]] static void load(const Rows& rows, size_t word, Signed& first, Signed& second) {
    Signed even;
    Signed odd;
    gather(rows.data(), word, even);
    gather(rows.data() + 1, word, odd);
    interleave(even, odd, first, second);
  }
  [[gnu::target("avx512dq")]] static void store(const Rows& rows, size_t word, const Signed& first,
                                                const Signed& second) {
    Signed even;
    Signed odd;
    interleave(first, second, even, odd);
    scatter(rows.data(), word, even);
    scatter(rows.data() + 1, word, odd);
  }
  [[gnu::target("avx512dq")]] static uint32_t bits_of(const Signed& holds) {
    return _mm512_movepi64_mask(__m512i(holds));
  }
  [[gnu::target("avx512dq")]] static void choose(Signed& out, const Signed& fresh, uint32_t bits,
                                                 uint32_t first_bit) {
    out = Signed(
        _mm512_mask_blend_epi64(static_cast<__mmask8>(bits >> first_bit), __m512i(out), __m512i(fresh)));
  }

 private:
  // These two move a pair of every second row.
  [[gnu::target("avx512dq")]] static void gather(int64_t* const* rows, size_t word, Signed& pairs) {
    __m512i some = _mm512_zextsi128_si512(*pair_at(rows[0] + word));
    some = _mm512_inserti64x2(some, *pair_at(rows[2] + word), 1);
    some = _mm512_inserti64x2(some, *pair_at(rows[4] + word), 2);
    pairs = Signed(_mm512_inserti64x2(some, *pair_at(rows[6] + word), 3));
  }
  [[gnu::target("avx512dq")]] static void scatter(int64_t* const* rows, size_t word, const Signed& pairs) {
    *pair_at(rows[0] + word) = _mm512_extracti64x2_epi64(__m512i(pairs), 0);
    *pair_at(rows[2] + word) = _mm512_extracti64x2_epi64(__m512i(pairs), 1);
    *pair_at(rows[4] + word) = _mm512_extracti64x2_epi64(__m512i(pairs), 2);
    *pair_at(rows[6] + word) = _mm512_extracti64x2_epi64(__m512i(pairs), 3);
  }
  [[gnu::target("avx512dq")]] static void interleave(const Signed& a, const Signed& b, Signed& low,
                                                     Signed& high) {
    low = __builtin_shufflevector(a, b, 0, 8, 2, 10, 4, 12, 6, 14);
    high = __builtin_shufflevector(a, b, 1, 9, 3, 11, 5, 13, 7, 15);
  }
};
// NOLINTEND(portability-simd-intrinsics)
#endif

}  // namespace agentgpu::device
