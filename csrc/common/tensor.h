// Borrowed tensors and owned scratch memory, free of torch headers.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace bk {

// In the order of _DTYPES in bayes_kernels/_runtime/native.py.
enum class Dtype { f32, bf16, f16, f64, boolean, i64 };

// A tensor of up to five dimensions. Strides count elements; an absent tensor has no data.
struct View {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int64_t stride[5] = {};

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* as() const { return static_cast<T*>(data); }

  // The offset of the given leading indices.
  template <class... Index>
  int64_t at(Index... index) const {
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * stride[axis++]), ...);
    return offset;
  }
};

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0)
      : data_(static_cast<T*>(::operator new(size * sizeof(T), kAlignment))) {}
  operator T*() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* p) const { ::operator delete(p, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace bk
