#include "api.h"
#include "common/module.h"

namespace bk {
namespace {

constexpr Converter indices = address<int64_t>, given_indices = address<const int64_t>;

PyObject* draw(PyObject*, PyObject* args) {
  Problem p;
  long long passes, batch, n, block;
  int64_t *positions, *ranks;
  const char* isa;
  int fixed, threads;
  if (!PyArg_ParseTuple(args, "(LLLL)(O&O&O&)dp(II)O&O&si", &passes, &batch, &n, &block,
                        given_indices, &p.slots, in, &p.logits, flags, &p.mask, &p.spread, &fixed,
                        &p.key[0], &p.key[1], indices, &positions, indices, &ranks, &isa, &threads))
    return nullptr;
  p.passes = passes;
  p.batch = batch;
  p.n = n;
  p.block = block;
  p.fixed = fixed;
  return run(isa, [&](const Kernels& k) { k.draw(p, positions, ranks, threads); });
}

}  // namespace
}  // namespace bk

BK_DEFINE_MODULE(BK_METHOD(draw))
