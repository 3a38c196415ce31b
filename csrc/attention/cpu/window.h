// The bias as dense factors, for a tile whose tokens stay near their places in every pass.
//
// All keys that any pass puts near a vector of queries then lie in one short run, its window. The
// passes share those keys' weights and values, and nothing is gathered. Otherwise see bands.h.
#pragma once

#include "totals.h"

namespace bk::BK_ISA {

// Calls visit(a group's size as a type, its first pass). Five passes fill the registers.
template <int Group = 5, class Visit>
BK_INLINE void for_pass_groups(int64_t passes, const Visit& visit, int64_t first = 0) {
  for (; first + Group <= passes; first += Group)
    visit(std::integral_constant<int, Group>{}, first);
  if constexpr (Group > 1)
    if (first < passes) for_pass_groups<Group - 1>(passes, visit, first);
}

// `i` is always the first of a vector of queries.
class Window {
 public:
  struct Keys {
    int64_t first, count;
    int64_t each;            // one query's near keys lie in a run of this many,
    int32_t starts[kLanes];  // which starts so far into the window
  };

  const int64_t pitch;  // of a [key][pass][lane] array
  const int64_t size;   // of such an array for one vector, with a spare key
  bool fits = false;    // nothing below may be used otherwise

  explicit Window(const Tile& tile)
      : pitch(tile.p.passes * kLanes),
        size((std::min(tile.p.n, 2 * tile.head.band + kLanes) + 1) * pitch),
        tile_(tile),
        head_(tile.head),
        entries_(tiles_to_keep()),
        all_factors_(entries_.size() * kTileVectors * size),
        all_slots_(entries_.size() * kTileVectors * tile.p.passes) {}

  // Call this after the tile is computed.
  BK_NOINLINE void compute() {
    const int64_t index = tile_.tokens[0] / kTile % entries_.size();
    Entry& entry = entries_[index];
    keys_ = entry.keys;
    factors_ = all_factors_ + index * kTileVectors * size;
    slots_ = all_slots_ + index * kTileVectors * tile_.p.passes;
    fits = entry.fits;
    if (entry.h == head_.h && entry.arrangement == head_.arrangement &&
        std::equal(entry.tokens, entry.tokens + kTile, tile_.tokens))
      return;
    fits = true;
    for (int i = 0; fits && i < tile_.lanes; i += kLanes) fits = find_keys(i) && find_slots(i);
    for (int i = 0; fits && i < tile_.lanes; i += kLanes) find_factors(i);
    entry.h = head_.h, entry.arrangement = head_.arrangement, entry.fits = fits;
    std::copy_n(tile_.tokens, kTile, entry.tokens);
  }

  const Keys& keys(int i) const { return keys_[i / kLanes]; }

  // expm1 of the bias, as [key][pass][lane].
  float* factors(int i) const { return factors_ + i / kLanes * size; }

  // The window's part of a [key][query] matrix.
  template <class Float>
  Float* part(Float* matrix, int i) const { return matrix + keys(i).first * kTile + i; }

  // Calls use(m, the sum over keys of pass m's factor times the matrix).
  template <class Use>
  BK_INLINE void weighted_sums(const float* matrix, int i, const Use& use) const {
    for_pass_groups(tile_.p.passes, [&](auto group, int64_t first) BK_INLINE_LAMBDA {
      constexpr int kGroup = group;
      Vec sum[kGroup] = {};
      const float *w = factors(i) + first * kLanes, *x = part(matrix, i);
      for (int64_t j = keys(i).count; j > 0; --j, w += pitch, x += kTile)
        BK_UNROLL for (int m = 0; m < kGroup; ++m) sum[m] += load(w + m * kLanes) * load(x);
      BK_UNROLL for (int m = 0; m < kGroup; ++m) use(first + m, sum[m]);
    });
  }

  BK_NOINLINE void find_totals(Totals& totals, int i) const {
    weighted_sums(tile_.weights, i, [&](int64_t m, Vec sum) BK_INLINE_LAMBDA {
      totals.set(m, i, load(tile_.total + i) + sum);
    });
  }

  // out[key][lane] = `scale` times the sum over passes of the factor times by_pass[pass][query].
  BK_NOINLINE void mix(const float* by_pass, Vec scale, int i, float* out) const {
    const int64_t count = keys(i).count;
    for_pass_groups(tile_.p.passes, [&](auto group, int64_t first) BK_INLINE_LAMBDA {
      constexpr int kGroup = group;
      Vec x[kGroup];
      BK_UNROLL for (int m = 0; m < kGroup; ++m)
        x[m] = scale * load(by_pass + (first + m) * kTile + i);
      const float* w = factors(i) + first * kLanes;
      for (float* to = out; to < out + count * kLanes; to += kLanes, w += pitch) {
        Vec sum = first ? load(to) : Vec{};
        BK_UNROLL for (int m = 0; m < kGroup; ++m) sum += load(w + m * kLanes) * x[m];
        store(to, sum);
      }
    });
  }

  // Makes the kept weights the sum of the passes' normalised ones, over alpha. `mixed` is the mix
  // of the inverse totals, over alpha.
  void reweigh(const float* mixed, int i) const {
    float* kept = part(tile_.kept, i);
    for (int64_t j = keys(i).count; j > 0; --j, kept += kTile, mixed += kLanes)
      store(kept, load(kept) + load(kept) * load(mixed));
  }

  // For each query from i on, a group of passes shares the loads of its own near values. `weights`
  // is laid out as the factors are. finish(query) takes each block of the product, as in gemm.h.
  template <int Group, class Finish>
  BK_INLINE void sum_values(const float* weights, int i, const Finish& finish) const {
    const int64_t paired = head_.width / (2 * kLanes) * 2 * kLanes;
    if (paired > 0) sum_values<Group, 2>(weights, i, 0, paired, finish);
    if (paired < head_.width) sum_values<Group, 1>(weights, i, paired, head_.width, finish);
  }

  // Calls visit(rows, offsets) for each kLanes slots near the queries in pass m. A slot's row is
  // `step` times its key's place in the window, or the spare place. For query l, the first of the
  // slots has the bias at offsets[l].
  template <class Visit>
  BK_INLINE void for_squares(int64_t m, int i, uint32_t step, const Visit& visit) const {
    const Slots& near = slots_[m * kTileVectors + i / kLanes];
    const uint32_t first = keys(i).first, count = keys(i).count;
    for (int32_t slot = near.first; slot < near.end; slot += kLanes) {
      const UVec key = bit_cast<UVec>(load(head_.keys_by_slot(m) + slot)) - first;
      uint32_t rows[kLanes];
      int32_t offsets[kLanes];
      const UVec places = (key < count ? key : UVec{} + count) * step;
      std::memcpy(rows, &places, sizeof rows);
      store(offsets, slot + static_cast<int32_t>(head_.radius) - load(near.of_queries));
      visit(opaque(rows), opaque(offsets));
    }
  }

 private:
  struct Slots {
    int32_t first, end, of_queries[kLanes];
  };

  struct Entry {
    int64_t h = -1, arrangement = -1;
    int32_t tokens[kTile];
    bool fits = false;
    Keys keys[kTileVectors];
  };

  // The next sample can use a head's windows again, if they stay in the second cache.
  int64_t tiles_to_keep() const {
    constexpr int64_t kMostFloats = 1 << 16;
    const int64_t tiles = ceil_div(tile_.p.n, kTile);
    const bool repeats = tile_.p.batch > 1 && samples_lie_alike(tile_.p);
    return repeats && tiles * kTileVectors * size <= kMostFloats ? tiles : 1;
  }

  template <int Group, int Vectors, class Finish>
  BK_NOINLINE void sum_values(const float* weights, int i, int64_t begin, int64_t end,
                              Finish finish) const {
    const int64_t width = head_.width, step = pitch;
    const Keys& own = keys(i);
    const float* values = head_.values + own.first * width;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t start = own.starts[lane];
      const Strided left{weights + start * step + lane, kLanes, step};
      const Matrix right{values + start * width, width};
      for (int64_t col = begin; col < end; col += Vectors * kLanes)
        gemm_block<Group, Vectors>(0, col, left, right, own.each, finish(i + lane));
      tile_.ahead.fetch();
    }
  }

  bool find_keys(int i) {
    int64_t first = tile_.limit, end = 0, each = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Head::Reach reach = head_.reach(tile_.tokens[i + lane]);
      first = std::min<int64_t>(first, reach.first);
      end = std::max<int64_t>(end, reach.end);
      each = std::max<int64_t>(each, reach.end - reach.first);
    }
    const int64_t count = std::max<int64_t>(0, std::min(end, tile_.limit) - first);
    Keys& own = keys_[i / kLanes] = {first, count, std::min(each, count), {}};
    for (int lane = 0; lane < kLanes; ++lane)
      own.starts[lane] = std::clamp<int64_t>(head_.reach(tile_.tokens[i + lane]).first - first, 0,
                                             count - own.each);
    return each <= 3 * head_.band / 2 + 2 && count * pitch < size;
  }

  bool find_slots(int i) {
    for (int64_t m = 0; m < tile_.p.passes; ++m) {
      Slots& near = slots_[m * kTileVectors + i / kLanes];
      int64_t lowest = tile_.p.n, highest = 0;
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t slot = near.of_queries[lane] = head_.slot(m, tile_.tokens[i + lane]);
        lowest = std::min(lowest, slot), highest = std::max(highest, slot);
      }
      if (highest - lowest + kLanes > Head::kMargin) return false;
      near.first = std::max<int64_t>(0, lowest - head_.radius);
      near.end = std::min(tile_.p.n, highest + head_.radius + 1);
    }
    return true;
  }

  // Over consecutive slots, one query's factors are a run of the table. A transpose puts the
  // queries in the lanes.
  void find_factors(int i) {
    const float* table = head_.extra;
    fill(factors(i), keys(i).count * pitch);
    for (int64_t m = 0; m < tile_.p.passes; ++m) {
      float* out = factors(i) + m * kLanes;
      for_squares(m, i, pitch, [=](auto rows, auto offsets) BK_INLINE_LAMBDA {
        Vec square[kLanes];
        load_transposed(square, [=](int lane) { return table + offsets[lane]; });
        BK_UNROLL for (int l = 0; l < kLanes; ++l) store(out + rows[l], square[l]);
      });
    }
  }

  const Tile& tile_;
  const Head& head_;
  std::vector<Entry> entries_;
  Buffer<float> all_factors_;
  Buffer<Slots> all_slots_;
  // Those of the current tile's entry.
  Keys* keys_ = nullptr;
  float* factors_ = nullptr;  // [vector][key][pass][lane]
  Slots* slots_ = nullptr;    // [pass][vector]
};

}  // namespace bk::BK_ISA
