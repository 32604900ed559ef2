// A program with neither a driver nor the CUDA runtime links, and gets errors.
#include <string.h>

#include "caller.h"
#include "cudalane_sp1.h"

// SP1's own header has this definition.
const cudaStream_t DEFAULT_STREAM = NULL;

int main(void) {
  dim3 one = {1, 1, 1};
  CHECK(
      strstr(cuda_launch_kernel(&one, one, one, NULL, 0, DEFAULT_STREAM).message, "CUDA runtime"));
  CHECK(strstr(cuda_device_synchronize().message, "driver could not be loaded"));
  CHECK(strcmp(CUDA_OUT_OF_MEMORY.message, "out of memory") == 0);
}
