#include "algorithms/route_algorithm.h"

#include "kernels/common/bias.h"
#include "kernels/common/layouts.h"

namespace convscope {
namespace {

// The bias's kernels read planes wherever they start.
at::Tensor ready_to_sum(const at::Tensor& t) {
  const bool planes = t.is_contiguous() && t.numel() > t.size(0) * t.size(1);
  return planes ? t : laid_out(t, t.stride(1) == 1);
}

class RouteAlgorithm final : public Algorithm {
 public:
  RouteAlgorithm(const Route& route, const RouteChoice& choice, Route::Run run,
                 const Problem& problem, std::unique_ptr<Algorithm> inner)
      : route_(route),
        run_(std::move(run)),
        problem_(as_route_sees(problem).value()),
        transposed_(problem.transposed),
        inner_(std::move(inner)) {
    id = (inner_ ? inner_->id : AlgorithmId()).inside(choice);
    notes = route.notes(problem_) | (inner_ ? inner_->notes : 0);
  }

  at::Tensor run(const Tensors& given) const override {
    Tensors tensors = given;
    if (transposed_) std::swap(tensors[kInput], tensors[kOutput]);
    tensors[problem_.result()] = at::Tensor();
    const bool sums = problem_.result() == kWeight;
    // A transposed layer's bias is on the side that a route takes for the input.
    const bool fused = sums ? route_.sums_bias && !transposed_ : route_.adds_bias;
    const bool ours = problem_.has_bias() && !fused;
    if (!fused) tensors[kBias] = at::Tensor();
    // First, while the gradient that the last kernel wrote or read may still be in the cache.
    if (ours && sums) sum_for_bias(ready_to_sum(given[kOutput]), given[kBias]);
    at::Tensor result = as_if_new(run_(problem_, tensors, inner_.get()), problem_.channels_last);
    if (ours && !sums) add_bias(result, given[kBias]);
    return result;
  }

  int64_t cudnn_workspace_bytes() const override {
    return inner_ ? inner_->cudnn_workspace_bytes() : 0;
  }

 private:
  const Route& route_;
  Route::Run run_;
  Problem problem_;
  bool transposed_;
  std::unique_ptr<Algorithm> inner_;
};

}  // namespace

std::optional<Problem> as_route_sees(const Problem& problem) {
  Problem p = problem.lifted();
  p.alignment = Problem().alignment;
  if (!p.transposed) return p;
  const Shape input = p.shape(kInput), output = p.shape(kOutput);
  std::copy(output.begin(), output.end(), p.input.begin());
  p.transposed = false;
  p.output_padding = {};
  if (p.pass != Pass::BackwardFilter) {
    p.pass = p.pass == Pass::Forward ? Pass::BackwardData : Pass::Forward;
  }
  // Output padding past the stride has no such counterpart.
  return p.shape(kOutput) == input ? std::optional(p) : std::nullopt;
}

std::unique_ptr<Algorithm> wrap_route(const Route& route, const RouteChoice& choice, Route::Run run,
                                      const Problem& problem, std::unique_ptr<Algorithm> inner) {
  return std::make_unique<RouteAlgorithm>(route, choice, std::move(run), problem, std::move(inner));
}

}  // namespace convscope
