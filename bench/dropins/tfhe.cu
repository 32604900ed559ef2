// tfhe-cuda-common's runtime layer, beside its drop-in.
#include "cudalane_tfhe.h"
#include "sides.h"

int main(int argc, char** argv) {
  load(argc, argv);
  void* stream = ON(ORIGINAL, cuda_create_stream_ffi)(0);
  using Drop = void(void*, void*, uint32_t);
  const char* name = "_Z15cuda_drop_asyncPvP11CUstream_stj";
  Drop* const drop[] = {find<Drop>(ORIGINAL, name), find<Drop>(OURS, name)};
  compare_calls("tfhe-rs: allocate and free 1 MiB", cudaStream_t(stream), [&](Side side) {
    drop[side](ON(side, cuda_malloc_async)(1 << 20, stream, 0), stream, 0);
  });
}
