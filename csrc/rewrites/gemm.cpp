#include "rewrites/gemm.h"

#include <ATen/Context.h>
#include <ATen/ops/bmm.h>
#include <library_types.h>

#include "aten/versions.h"
#include "core/errors.h"
#include "core/operation.h"

// cuBLAS's header needs parts of the CUDA toolkit that torch's wheels leave out.
extern "C" int cublasGemmStridedBatchedEx(cublasContext*, int transpose_a, int transpose_b, int m,
                                          int n, int k, const void* alpha, const void* a,
                                          cudaDataType, int lda, long long stride_a, const void* b,
                                          cudaDataType, int ldb, long long stride_b,
                                          const void* beta, void* c, cudaDataType, int ldc,
                                          long long stride_c, int batch, int compute,
                                          int algorithm);
extern "C" int cublasGetMathMode(cublasContext*, int* mode);
extern "C" int cublasSetMathMode(cublasContext*, int mode);

namespace convscope {
namespace {

constexpr int kCompute32F = 68, kCompute64F = 70, kCompute32FFastTf32 = 77, kDefaultAlgorithm = -1;
constexpr int kNoReducedPrecisionReduction = 16;

cudaDataType blas_type(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return CUDA_R_16F;
    case at::kBFloat16:
      return CUDA_R_16BF;
    case at::kDouble:
      return CUDA_R_64F;
    default:
      return CUDA_R_32F;
  }
}

// A batch of matrices as cuBLAS takes it, copied only if neither axis is packed.
struct BlasOperand {
  explicit BlasOperand(const at::Tensor& given) : tensor(given) {
    const auto packed_along = [&](int inner, int outer) {
      return (tensor.stride(inner) == 1 || tensor.size(inner) == 1) &&
             (tensor.size(outer) == 1 ||
              (tensor.stride(outer) >= tensor.size(inner) && tensor.stride(outer) <= INT_MAX));
    };
    transposed = !packed_along(2, 1) && packed_along(1, 2);
    if (!transposed && !packed_along(2, 1)) tensor = tensor.contiguous();
    const int inner = transposed ? 1 : 2, outer = 3 - inner;
    leading = tensor.size(outer) == 1 ? tensor.size(inner) : tensor.stride(outer);
  }

  at::Tensor tensor;
  bool transposed;
  int leading;
};

}  // namespace

at::Tensor multiply(const Problem& problem, const at::Tensor& a, const at::Tensor& b, bool wide) {
  const at::ScalarType type = wide && a.element_size() == 2 ? at::kFloat : a.scalar_type();
  if (!a.is_cuda()) return at::bmm(a.to(type), b.to(type));
  const int64_t batch = a.size(0), rows = a.size(1), columns = b.size(2), depth = a.size(2);
  if (std::max({batch, rows, columns, depth}) > INT_MAX) throw Refused("too large for cuBLAS");

  at::Tensor product = uninitialised({batch, rows, columns}, a.options().dtype(type));
  const BlasOperand left(a), right(b);
  const bool tf32 = problem.dtype == DType::Float32 && problem.allow_tf32;
  const at::NoTF32Guard plain_handle;
  cublasContext* const handle = current_blas_handle();
  int math = 0;
  cublasGetMathMode(handle, &math);
  if (a.element_size() == 2 && !products_allow_reduced_precision(problem.dtype)) {
    cublasSetMathMode(handle, math | kNoReducedPrecisionReduction);
  }
  // cuBLAS is column-major, so it is asked for the transpose of the product.
  const int status = cublasGemmStridedBatchedEx(
      handle, right.transposed, left.transposed, columns, rows, depth,
      scale_factor(problem.dtype, 1), right.tensor.const_data_ptr(), blas_type(b), right.leading,
      right.tensor.stride(0), left.tensor.const_data_ptr(), blas_type(a), left.leading,
      left.tensor.stride(0), scale_factor(problem.dtype, 0), product.mutable_data_ptr(),
      blas_type(product), columns, rows * columns, batch,
      problem.dtype == DType::Float64 ? kCompute64F
      : tf32                          ? kCompute32FFastTf32
                                      : kCompute32F,
      kDefaultAlgorithm);
  cublasSetMathMode(handle, math);
  if (status != 0) {
    throw Refused("cuBLAS failed with status " + std::to_string(status), Refused::Cause::Fault);
  }
  return product;
}

}  // namespace convscope
