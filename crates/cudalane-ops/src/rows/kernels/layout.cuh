// The matrices of a backward pass, in chunks. Each gradient lies as its array does.
#pragma once

#include "base.cuh"

struct Layout {
  u64 rows, chunks, x_stride, out_stride;
};
