// Exact assignment by shortest augmenting paths: one block for a matrix, its threads sharing out
// the columns. Arithmetic and ties are as in ../cpu/solver.h, so both find the same full matching.
//
// A thread owns columns threadIdx.x, threadIdx.x + blockDim.x, ... While a path is being searched
// for, it writes only its own columns' `distance`, `came_from` and `settled`, and the rest is
// read-only. Every branch around a barrier depends on values that the whole block shares.
#pragma once

#include "assignment/cuda/nearest.cuh"

namespace bk::cuda {

// Two doubles, four indices and a flag for each column; a multiple of 8, to align doubles.
__host__ __device__ constexpr int64_t solver_bytes(int64_t columns) { return 32 * columns; }

template <class T>
struct Costs {
  const T* data;
  int64_t row_stride;
  bool negated;
  int64_t column_stride = 1;
  // Unless it is NaN, any row may be left out at this cost, and a pair must cost less.
  double gate = NAN;

  __device__ bool is_gated() const { return gate == gate; }

  __device__ double operator()(int32_t i, int32_t j) const {
    const T given = data[i * row_stride + j * column_stride];
    const double cost = negated ? -given : given;
    return cost >= gate ? INFINITY : cost;
  }
};

template <class T>
class Solver {
 public:
  // `boards` is 2 * kMostWarps of shared memory; `memory` is solver_bytes(columns) of any kind.
  __device__ Solver(Costs<T> cost, int32_t rows, int32_t columns, Candidate* boards, char* memory)
      : given_(cost), rows_(rows), columns_(columns), boards_(boards),
        price_(reinterpret_cast<double*>(memory)), distance_(price_ + columns),
        came_from_(reinterpret_cast<int32_t*>(distance_ + columns)), row_of_(came_from_ + columns),
        column_of_(row_of_ + columns),
        level_at_(reinterpret_cast<uint16_t*>(column_of_ + columns)),
        settled_(reinterpret_cast<bool*>(level_at_ + columns)) {}

  // False if the costs hold NaN or -inf, or if without a gate no matching avoids +inf. Every thread
  // must call it, and none reads a cost once any has returned.
  __device__ bool solve() {
    __syncthreads();  // a row's costs may have been written by other threads
    for (int32_t i = threadIdx.x; i < rows_; i += blockDim.x) level_at_[i] = find_level(i);
    __syncthreads();
    if (__syncthreads_or(!set_prices())) return false;
    for (int32_t i = 0; i < rows_; ++i)
      if (!add_row(i)) return false;
    return true;
  }

  // Each is -1 for one that is left out.
  __device__ int32_t column_of(int32_t i) const { return column_of_[i]; }
  __device__ int32_t row_of(int32_t j) const { return row_of_[j]; }

 private:
  // In a rank, above the column. A free column wins a tie, so that tied costs stay quadratic.
  static constexpr uint32_t kFree = 1u << 31;
  static constexpr uint16_t kNoLevel = 0xffff;

  // The shortest path so far that leaves a row out.
  struct Leaving {
    double distance;  // less the gate
    int32_t row;
  };

  // The column of the cost that the whole row can lose exactly: see `level` in ../cpu/matching.h.
  __device__ uint16_t find_level(int32_t i) const {
    int32_t at = 0;
    while (at < kNoLevel && at + 1 < columns_ && given_(i, at) == INFINITY) ++at;
    const double first = given_(i, at);
#pragma unroll 1
    for (int32_t j = at; j < columns_; ++j) {
      const double cost = given_(i, j), gap = fabs(cost - first);
      const bool close = gap < fabs(first) && gap < fabs(cost);
      if (!close && (j == at || cost != INFINITY)) return kNoLevel;
    }
    return at;
  }

  __device__ double level_of(int32_t i) const {
    return level_at_[i] == kNoLevel ? 0 : given_(i, level_at_[i]);
  }
  __device__ double cost_at(int32_t i, int32_t j) const { return given_(i, j) - level_of(i); }

  // If every column will be matched, prices start from the columns' minima. Otherwise the free
  // columns must share one price.
  __device__ bool set_prices() {
    bool valid = true;
    for (int32_t j = threadIdx.x; j < columns_; j += blockDim.x) {
      double least = INFINITY;
      for (int32_t i = 0; i < rows_; ++i) {
        const double cost = cost_at(i, j);
        valid &= cost > -INFINITY;
        least = cost < least ? cost : least;
      }
      price_[j] = rows_ < columns_ || given_.is_gated() || least == INFINITY ? 0 : least;
      row_of_[j] = -1;
    }
    return valid;
  }

  // Dijkstra's search from a free row to the nearest free column. Each turn settles a matched
  // column or ends the search, so there are at most `start + 1`. With a gate, the path may end at
  // a row that is then left out: see `add_row` in ../cpu/matching.h.
  __device__ bool add_row(int32_t start) {
    for (int32_t j = threadIdx.x; j < columns_; j += blockDim.x) {
      distance_[j] = INFINITY;
      settled_[j] = false;
    }
    Leaving leaving{INFINITY, start};
    double reach = 0;  // of the last column settled
    Candidate own = scan(start, -1, reach, leaving);
    for (int32_t turn = 0; turn <= start; ++turn) {
      const Candidate nearest = best_of_block(own, boards_ + turn % 2 * kMostWarps);
      if (given_.is_gated() && !(nearest.distance < given_.gate + leaving.distance)) {
        augment(start, -1, leaving.row, reach);
        return true;
      }
      if (nearest.distance == INFINITY) return false;
      const int32_t j = nearest.rank & ~kFree;
      reach = nearest.distance;
      if (nearest.rank & kFree) {
        augment(start, j, -1, reach);
        return true;
      }
      own = scan(row_of_[j], j, reach, leaving);
    }
    return false;  // never reached, but no fault can make a kernel hang
  }

  // Settles column `via`, at distance `reach`, and shortens the distances by paths through its row.
  // Returns this thread's nearest unsettled column. The free row has no column: `via` is -1.
  __device__ Candidate scan(int32_t i, int32_t via, double reach, Leaving& leaving) {
    // A turn's longest wait is for its costs. Most threads need only these two, loaded together.
    const int32_t first = threadIdx.x;
    const double first_cost = cost_at(i, first < columns_ ? first : 0);
    const double offset = via < 0 ? 0 : reach - (cost_at(i, via) - price_[via]);
    if (given_.is_gated() && offset - level_of(i) < leaving.distance)
      leaving = {offset - level_of(i), i};
    Candidate best;
#pragma unroll 1
    for (int32_t j = first; j < columns_; j += blockDim.x) {
      const double through = ((j == first ? first_cost : cost_at(i, j)) - price_[j]) + offset;
      if (j == via) settled_[j] = true;
      if (settled_[j]) continue;
      if (through < distance_[j]) {
        distance_[j] = through;
        came_from_[j] = i;
      }
      const Candidate column{distance_[j], row_of_[j] < 0 ? j | kFree : j};
      if (column.beats(best)) best = column;
    }
    return best;
  }

  // Updates the prices, and moves each row on the path to its next column. The path ends at the
  // free column `end`, or at the row `left_out`; the other is -1.
  __device__ void augment(int32_t start, int32_t end, int32_t left_out, double length) {
    for (int32_t j = threadIdx.x; j < columns_; j += blockDim.x)
      if (settled_[j]) price_[j] += distance_[j] - length;
    if (threadIdx.x == 0) {
      if (left_out >= 0) {
        end = left_out == start ? -1 : column_of_[left_out];
        column_of_[left_out] = -1;
      }
      for (int32_t j = end, moves = 0; j >= 0 && moves <= start; ++moves) {
        const int32_t i = came_from_[j], left = i == start ? -1 : column_of_[i];
        row_of_[j] = i;
        column_of_[i] = j;
        j = left;
      }
    }
    __syncthreads();  // the matching is whole again
  }

  const Costs<T> given_;
  const int32_t rows_, columns_;
  Candidate* const boards_;
  double *const price_, *const distance_;
  int32_t *const came_from_, *const row_of_, *const column_of_;
  uint16_t* const level_at_;
  bool* const settled_;
};

}  // namespace bk::cuda
