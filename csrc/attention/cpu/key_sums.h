// Adds up the key and value gradients of a head whose shares run on different threads.
#pragma once

#include "schedule.h"

namespace bk::BK_ISA {

// Shares add in the order of their numbers, so the bits do not depend on the threads. A share waits
// only for earlier ones: these must have been started, and must not wait behind later ones.
class KeySums {
 public:
  // Heads take turns at one sum for each thread. `size` counts the floats of one gradient.
  KeySums(const std::vector<Share>& shares, int threads, int64_t size) : size_(size) {
    std::vector<int64_t> turns(threads);
    int64_t heads = 0;
    for (const Share& share : shares) {
      if (share.parts == 1) break;
      heads += share.part == 0;
      const int64_t sum = (heads - 1) % threads;
      tickets_.push_back({sum, turns[sum]++});
    }
    const int64_t sums = std::min<int64_t>(heads, threads);
    sums_ = Buffer<float>(sums * 2 * size);
    serving_ = std::vector<std::atomic<int64_t>>(sums);
  }

  // Adds the first `count` floats of a share's gradients to those of the shares before it. The
  // last share of a head is left with the totals.
  void add(int64_t index, const Share& share, float* keys, float* values, int64_t count) {
    const auto [sum, turn] = tickets_[index];
    while (serving_[sum].load(std::memory_order_acquire) != turn) std::this_thread::yield();
    float* total = sums_ + sum * 2 * size_;
    for (float* own : {keys, values}) {
      if (share.part == 0) std::copy_n(own, count, total);
      else if (share.part + 1 < share.parts) add_scaled(total, 1, own, count);
      else add_scaled(own, 1, total, count);
      total += size_;
    }
    serving_[sum].store(turn + 1, std::memory_order_release);
  }

 private:
  struct Ticket {
    int64_t sum, turn;
  };

  const int64_t size_;
  std::vector<Ticket> tickets_;  // [share]
  Buffer<float> sums_;           // [sum][keys, values][size]
  std::vector<std::atomic<int64_t>> serving_;
};

}  // namespace bk::BK_ISA
