// What a block leaves for attention_merge when the keys are split among blocks.
#pragma once

#include "problem.cuh"

// One row's softmax over one span of keys. A weight is 2^((product - largest) · factor).
struct __align__(16) Partial {
  float largest;
  float factor;
  float total;
};

// Mirrors `Split` in cuda.rs. Each row has `count` consecutive Partials, and as many rows of
// weighted sums.
struct Split {
  u32 count;
  u32 keys;  // In each span.
};
