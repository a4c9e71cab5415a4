/* A program written against kgen 0.1.0's export of specs/called.kgen. It launches nothing, so it needs no GPU. */
#include <assert.h>
#include <kernels.h>
#include <string.h>

int main(void) {
  static float x[3 * 7], w[5 * 7], y[3 * 8];
  size_t bytes;
  assert(kernels_affine_workspace_size(3, 7, 5, 8, &bytes) == KERNELS_OK);
  assert(kernels_largest_workspace_size(3, 5, &bytes) == KERNELS_OK);

  /* Rows of 5 that are 4 apart overlap. */
  assert(kernels_affine(x, w, y, 3, 7, 5, 4, 2.0f, NULL, 0, NULL) == KERNELS_INVALID_SIZE);
  assert(kernels_affine(x, NULL, y, 3, 7, 5, 8, 2.0f, NULL, 0, NULL) == KERNELS_INVALID_POINTER);
  assert(kernels_affine(y, w, y, 3, 7, 5, 8, 2.0f, NULL, 0, NULL) == KERNELS_OVERLAP);

  /* Three taps fit two pixels with padding, but not once they are dilated. */
  assert(kernels_slide_workspace_size(1, 2, 2, 3, 3, 2, 1, 0, 1, &bytes) == KERNELS_OK);
  assert(kernels_slide_workspace_size(1, 2, 2, 3, 3, 1, 2, 0, 1, &bytes) == KERNELS_INVALID_SIZE);

  assert(strcmp(kernels_status_text(KERNELS_OK), kernels_status_text(KERNELS_OVERLAP)) != 0);
  return 0;
}
