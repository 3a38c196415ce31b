// The pairs under a gate, row by row, and their columns' prices. A tracker's gate leaves a row
// only a few, so one pass over the block finds them, and nothing else is copied.
//
// A loop over one row's pairs would mispredict its end each time, so these loops are over all.
#pragma once

#include "assignment/cpu/block.h"
#include "assignment/cpu/costs.h"
#include "assignment/cpu/under.h"

namespace bk::BK_ISA {

template <class T>
class SparseCosts {
 public:
  SparseCosts(int64_t most_rows, int64_t most_columns)
      : rows(most_rows), columns(most_columns), start(rows + 2), cheapest(rows),
        column(most_pairs() + 1), cost(most_pairs() + 1), price(columns),
        words_(rows * columns / kWordBits + columns + kBatch),
        found_(most_pairs() + kBatch * kWordBits) {}

  // False if the block has too many pairs under the limit, or one that is NaN or huge.
  bool read(const Block<T>& block, T limit) {
    rows = block.rows;
    columns = block.columns;
    const bool across = block.by_row == 1 && block.by_column != 1;  // in the order of memory
    const Block<T> lines = across ? block.transposed() : block;
    if (block.sign < 0) mark<true>(lines, limit);
    else mark<false>(lines, limit);
    const int64_t count = list(lines);
    if (count > most_pairs()) return false;
    for (int64_t k = 0; across && k < count; ++k) std::swap(found_[k].row, found_[k].column);
    std::fill_n(+price, columns, 0);
    return sort_by_row(block, count);
  }

  T at(int64_t i, int64_t j) const {
    T found = kInf;
    for (int64_t k = start[i]; k < start[i + 1]; ++k) found = column[k] == j ? cost[k] : found;
    return found;
  }

  int64_t rows, columns;
  Buffer<int64_t> start, cheapest;  // of each row's pairs. If none, its cheapest is past them all
  Buffer<int32_t> column;
  Buffer<T> cost;
  Buffer<double> price;
  T smallest, largest;  // of the costs' magnitudes

 private:
  static constexpr int kBatch = 32;  // words, with a bit for each in another

  struct Pair {
    int32_t row, column;
  };

  // With more, whole rows are faster to search.
  int64_t most_pairs() const { return rows * (3 + columns / 96); }

  // The one pass over the costs. It has no branch and no address that depends on them.
  template <bool Negated>
  BK_NOINLINE void mark(const Block<T> lines, T limit) {
    const int64_t length = lines.columns, step = lines.by_column;
    const int64_t last = (length - 1) / kWordBits * kWordBits;
    const T* x = lines.data;
    uint32_t* word = words_;
    if (step == 1 && length >= kWordBits) {
      for (int64_t line = 0; line < lines.rows; ++line, x += lines.by_row) {
        for (int64_t j = 0; j < last; j += kWordBits) *word++ = under<Negated>(x + j, limit);
        // The last word overlaps the one before it, so that nothing outside the block is read.
        *word++ = under<Negated>(x + length - kWordBits, limit) >> (last + kWordBits - length);
      }
    } else {
      for (int64_t line = 0; line < lines.rows; ++line, x += lines.by_row)
        for (int64_t j = 0; j < length; j += kWordBits)
          *word++ = under<Negated>(x + j * step, step, std::min<int>(kWordBits, length - j), limit);
    }
    std::fill_n(word, kBatch, 0);
  }

  // Lists the marked pairs, until there are too many, and returns how many.
  int64_t list(const Block<T>& lines) {
    const uint64_t per_line = ceil_div(lines.columns, kWordBits), words = lines.rows * per_line;
    int64_t count = 0;
    for (uint64_t first = 0; first < words && count <= most_pairs(); first += kBatch) {
      const uint32_t* const batch = words_ + first;
      uint32_t occupied = 0;
      for (int k = 0; k < kBatch; ++k) occupied |= batch[k] ? 1u << k : 0;
      for (; occupied; occupied &= occupied - 1) {
        const int k = __builtin_ctz(occupied);
        const int32_t line = (first + k) / per_line, left = (first + k) % per_line * kWordBits;
        for (uint32_t bits = batch[k]; bits; bits &= bits - 1)
          found_[count++] = {line, left + __builtin_ctz(bits)};
      }
    }
    return count;
  }

  // A counting sort. Placing row i's pairs moves start[i + 1] from its first to past its last.
  bool sort_by_row(const Block<T> block, int64_t count) {
    std::fill_n(+start, rows + 2, 0);
    for (int64_t k = 0; k < count; ++k) ++start[found_[k].row + 2];
    std::partial_sum(+start, start + rows + 2, +start);
    std::fill_n(+cheapest, rows, count);
    column[count] = columns;
    cost[count] = kInf;
    T low = kInf, high = 0;
    bool modest = true;
    for (int64_t k = 0; k < count; ++k) {
      const auto [i, j] = found_[k];
      const int64_t place = start[i + 1]++, best = cheapest[i];
      const T x = block.at(i, j);
      cheapest[i] = best + (place - best) * (x <= cost[best]);  // with no branch
      column[place] = j;
      cost[place] = x;
      low = std::min(low, std::abs(x));
      high = std::max(high, std::abs(x));
      modest &= std::abs(x) <= kHuge;
    }
    smallest = low;
    largest = high;
    return modest;
  }

  Buffer<uint32_t> words_;  // a bit for each cost under the limit. Each line starts a new word
  Buffer<Pair> found_;
};

}  // namespace bk::BK_ISA
