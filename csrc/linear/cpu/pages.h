// malloc often takes a large array fresh from the system, and each 4 KB of it is then a page fault.
#pragma once

#include <sys/mman.h>

namespace bk::BK_ISA {

// Asks Linux for huge pages, as NumPy does, for the part of an array that is made of whole ones.
inline void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] int64_t floats) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), size = floats * sizeof(float);
  if (!data || size < 2 * kPage) return;
  const uintptr_t first = (start + kPage - 1) / kPage * kPage, end = (start + size) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a refusal costs only time
#endif
}

}  // namespace bk::BK_ISA
