// One pass of one convolution, as the layer sees it.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace convscope {

enum class Pass : int64_t { Forward, BackwardData, BackwardFilter };
enum class DType : int64_t { Float32, Float16, BFloat16, Float64 };

// `Fused` puts the bias into cuDNN's graph. Only a route asks for that.
enum class Bias : int64_t { None, Apart, Fused };

// A layer's tensors. A backward pass reads or writes their gradients in their place. Every problem
// has the three of kRoles.
enum Role { kInput, kWeight, kOutput, kBias };
constexpr std::array<Role, 3> kRoles = {kInput, kWeight, kOutput};

using Shape = std::vector<int64_t>;
using Pointers = std::array<void*, 4>;  // by Role

// PyTorch tells cuDNN of no alignment beyond this.
constexpr int64_t kFullAlignment = 32;

// Every member is 64 bits wide, so there is no padding and the bytes are the identity.
// Entries past `rank` keep their defaults.
struct Problem {
  int64_t rank = 2;  // spatial dimensions
  std::array<int64_t, 5> input = {1, 1, 1, 1, 1};
  std::array<int64_t, 5> weight = {1, 1, 1, 1, 1};
  std::array<int64_t, 3> stride = {1, 1, 1};
  std::array<int64_t, 3> padding = {0, 0, 0};
  std::array<int64_t, 3> dilation = {1, 1, 1};
  std::array<int64_t, 3> output_padding = {0, 0, 0};
  std::array<int64_t, 3> alignment = {kFullAlignment, kFullAlignment, kFullAlignment};  // by Role
  int64_t groups = 1;
  int64_t transposed = false;
  int64_t channels_last = false;
  int64_t deterministic = false;
  int64_t allow_tf32 = true;
  DType dtype = DType::Float32;
  Pass pass = Pass::Forward;
  Bias bias = Bias::None;  // a forward adds it, and backward_filter makes its gradient too

  // From text fields named as in a problem file ("input" -> "8,3,32,32").
  // Throws std::invalid_argument for an unknown field or an impossible convolution.
  static Problem parse(const std::map<std::string, std::string>& fields);

  Shape shape(Role role) const;
  Shape strides(Role role) const;  // packed, in this problem's layout
  int64_t elements(Role role) const;
  Role result() const;  // the tensor that this pass writes: new, and so fully aligned
  std::array<Role, 2> operands() const;  // the two that it reads

  // cuDNN has no 1-D convolutions: they run as 2-D with height 1.
  Problem lifted() const;
  bool is_depthwise() const { return !transposed && groups > 1 && groups == input[1]; }
  bool has_bias() const { return bias != Bias::None; }
  Problem with_bias(Bias other) const;
  bool forbids_tf32() const { return dtype == DType::Float32 && !allow_tf32; }
  // NVIDIA_TF32_OVERRIDE=0 turns TF32 off in NVIDIA's libraries, whatever torch's flags say.
  Problem under_tf32_override() const;

  std::string_view bytes() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
  bool operator==(const Problem& other) const { return bytes() == other.bytes(); }
  std::string describe() const;  // as Python's str() spells it
  Json to_json() const;
};

struct ProblemHash {
  size_t operator()(const Problem& p) const { return std::hash<std::string_view>()(p.bytes()); }
};

bool tf32_is_overridden();  // now: a script may set the variable long after convscope has loaded

const char* name_of(Role role);
const char* name_of(Pass pass);
const char* name_of(DType dtype);
int64_t size_of(DType dtype);
int64_t alignment_of(const void* pointer);
Shape packed_strides(const Shape& shape, bool channels_last);

}  // namespace convscope
