#include "core/problem.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <stdexcept>

namespace convscope {
namespace {

constexpr std::array<const char*, 3> kPassNames = {"forward", "backward_data", "backward_filter"};
constexpr std::array<const char*, 4> kDTypeNames = {"float32", "float16", "bfloat16", "float64"};

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

Shape parse_numbers(const std::string& field, const std::string& text) {
  Shape numbers;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    int64_t value = -1;
    const auto parsed = std::from_chars(text.data() + start, text.data() + end, value);
    require(parsed.ptr == text.data() + end && value >= 0,
            field + " must be whole numbers separated by commas, not '" + text + "'");
    numbers.push_back(value);
    start = end + 1;
  }
  return numbers;
}

template <size_t N>
int64_t parse_choice(const std::string& field, const std::string& text,
                     const std::array<const char*, N>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), text);
  require(found != choices.end(), "'" + text + "' is not a value of " + field);
  return found - choices.begin();
}

std::string joined(const int64_t* first, int64_t count) {
  std::string text;
  for (int64_t i = 0; i < count; ++i) text += (i ? "x" : "") + std::to_string(first[i]);
  return text;
}

void validate(const Problem& p) {
  require(p.groups > 0 && p.weight[0] % p.groups == 0,
          "groups must divide the weight's first size");
  require(p.input[1] == (p.transposed ? p.weight[0] : p.weight[1] * p.groups),
          "the input's channels do not match the weight");
  for (int i = 0; i < p.rank; ++i) {
    require(p.stride[i] > 0 && p.dilation[i] > 0, "stride and dilation must be positive");
  }
  const Shape output = p.shape(kOutput);
  require(*std::min_element(output.begin() + 2, output.end()) > 0, "the output would be empty");
  for (int64_t bytes : p.alignment) {
    require(bytes >= size_of(p.dtype) && kFullAlignment % bytes == 0,
            "alignment must be a power of two from the element size to 32");
  }
}

}  // namespace

const char* name_of(Role role) { return std::array{"input", "weight", "output", "bias"}[role]; }
const char* name_of(Pass pass) { return kPassNames[static_cast<size_t>(pass)]; }
const char* name_of(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }

int64_t size_of(DType dtype) {
  return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

int64_t alignment_of(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | kFullAlignment;
  return static_cast<int64_t>(address & -address);
}

Shape packed_strides(const Shape& shape, bool channels_last) {
  Shape strides(shape.size());
  int64_t step = 1;
  const auto place = [&](size_t dim) {
    strides[dim] = step;
    step *= std::max<int64_t>(shape[dim], 1);
  };
  if (channels_last) place(1);
  for (size_t dim = shape.size() - 1; dim >= 2; --dim) place(dim);
  if (!channels_last) place(1);
  place(0);
  return strides;
}

Problem Problem::parse(const std::map<std::string, std::string>& fields) {
  require(fields.count("input") && fields.count("weight"), "input and weight are required");
  const Shape input = parse_numbers("input", fields.at("input"));
  const Shape weight = parse_numbers("weight", fields.at("weight"));
  require(input.size() == weight.size() && input.size() >= 3 && input.size() <= 5,
          "input and weight must both have 3, 4 or 5 sizes");
  Problem p;
  p.rank = static_cast<int64_t>(input.size()) - 2;
  std::copy(input.begin(), input.end(), p.input.begin());
  std::copy(weight.begin(), weight.end(), p.weight.begin());

  std::array<int64_t, 2> operand_alignments = {kFullAlignment, kFullAlignment};
  for (const auto& entry : fields) {
    const std::string &field = entry.first, &text = entry.second;
    const auto spread = [&](int64_t* target, int64_t count) {
      const Shape numbers = parse_numbers(field, text);
      require(numbers.size() == 1 || static_cast<int64_t>(numbers.size()) == count,
              field + " has the wrong number of values");
      for (int64_t i = 0; i < count; ++i) target[i] = numbers[numbers.size() == 1 ? 0 : i];
    };
    const auto flag = [&] { return parse_choice<2>(field, text, {"false", "true"}); };
    if (field == "stride") {
      spread(p.stride.data(), p.rank);
    } else if (field == "padding") {
      spread(p.padding.data(), p.rank);
    } else if (field == "dilation") {
      spread(p.dilation.data(), p.rank);
    } else if (field == "output_padding") {
      spread(p.output_padding.data(), p.rank);
    } else if (field == "alignment") {
      spread(operand_alignments.data(), 2);
    } else if (field == "groups") {
      spread(&p.groups, 1);
    } else if (field == "transposed") {
      p.transposed = flag();
    } else if (field == "deterministic") {
      p.deterministic = flag();
    } else if (field == "allow_tf32") {
      p.allow_tf32 = flag();
    } else if (field == "bias") {
      p.bias = flag() ? Bias::Apart : Bias::None;
    } else if (field == "layout") {
      p.channels_last = parse_choice<2>(field, text, {"contiguous", "channels_last"});
    } else if (field == "dtype") {
      p.dtype = static_cast<DType>(parse_choice(field, text, kDTypeNames));
    } else if (field == "pass") {
      p.pass = static_cast<Pass>(parse_choice(field, text, kPassNames));
    } else {
      require(field == "input" || field == "weight", "unknown field '" + field + "'");
    }
  }
  for (int i = 0; i < 2; ++i) p.alignment[p.operands()[i]] = operand_alignments[i];
  if (p.dtype == DType::Float64) p.channels_last = false;  // as in PyTorch
  if (p.pass == Pass::BackwardData) p.bias = Bias::None;
  validate(p);
  return p;
}

Shape Problem::shape(Role role) const {
  if (role == kBias) return {transposed ? weight[1] * groups : weight[0]};
  if (role == kWeight) return {weight.begin(), weight.begin() + rank + 2};
  Shape sizes(input.begin(), input.begin() + rank + 2);
  if (role == kInput) return sizes;
  sizes[1] = transposed ? weight[1] * groups : weight[0];
  for (int i = 0; i < rank; ++i) {
    const int64_t span = dilation[i] * (weight[i + 2] - 1) + 1;
    sizes[i + 2] = transposed
                       ? (input[i + 2] - 1) * stride[i] - 2 * padding[i] + span + output_padding[i]
                       : (input[i + 2] + 2 * padding[i] - span + stride[i]) / stride[i];
  }
  return sizes;
}

Shape Problem::strides(Role role) const { return packed_strides(shape(role), channels_last); }

int64_t Problem::elements(Role role) const {
  int64_t count = 1;
  for (int64_t size : shape(role)) count *= size;
  return count;
}

Role Problem::result() const {
  return pass == Pass::Forward ? kOutput : pass == Pass::BackwardData ? kInput : kWeight;
}

std::array<Role, 2> Problem::operands() const {
  return {result() == kInput ? kWeight : kInput, result() == kOutput ? kWeight : kOutput};
}

Problem Problem::with_bias(Bias other) const {
  Problem p = *this;
  p.bias = other;
  return p;
}

bool tf32_is_overridden() {
  const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
  return value && std::string_view(value) == "0";
}

Problem Problem::under_tf32_override() const {
  Problem p = *this;
  if (dtype == DType::Float32 && tf32_is_overridden()) p.allow_tf32 = false;
  return p;
}

Problem Problem::lifted() const {
  if (rank != 1) return *this;
  Problem p = *this;
  p.rank = 2;
  // The unused entries hold the neutral values, so swapping makes the new axis neutral.
  std::swap(p.input[2], p.input[3]);
  std::swap(p.weight[2], p.weight[3]);
  for (auto* values : {&p.stride, &p.padding, &p.dilation, &p.output_padding}) {
    std::swap((*values)[0], (*values)[1]);
  }
  return p;
}

std::string Problem::describe() const {
  std::string text = joined(input.data(), rank + 2) + " >" + std::to_string(shape(kOutput)[1]);
  const auto add = [&](const char* letter, const int64_t* values, int64_t usual) {
    const bool alike = std::count(values, values + rank, values[0]) == rank;
    if (!alike || values[0] != usual) text += letter + joined(values, alike ? 1 : rank);
  };
  add(" k", &weight[2], 0);
  add(" s", stride.data(), 1);
  add(" p", padding.data(), 0);
  add(" d", dilation.data(), 1);
  if (groups != 1) text += " g" + std::to_string(groups);
  add(" op", output_padding.data(), 0);
  if (transposed) text += " T";
  if (has_bias()) text += " +b";

  text += std::array{" fp32", " fp16", " bf16", " fp64"}[static_cast<size_t>(dtype)];
  if (channels_last) text += " channels_last";
  if (forbids_tf32()) text += " no-TF32";
  if (deterministic) text += " deterministic";
  const int64_t first = alignment[operands()[0]], second = alignment[operands()[1]];
  if (std::min(first, second) < kFullAlignment) {
    text += " aligned-" + std::to_string(first);
    if (second != first) text += "," + std::to_string(second);
  }
  return text + " " + name_of(pass);
}

Json Problem::to_json() const {
  const auto spatial = [&](const std::array<int64_t, 3>& values) {
    return Json(Shape(values.begin(), values.begin() + rank));
  };
  return Json::object({{"input", shape(kInput)},
                       {"weight", shape(kWeight)},
                       {"stride", spatial(stride)},
                       {"padding", spatial(padding)},
                       {"dilation", spatial(dilation)},
                       {"groups", groups},
                       {"transposed", transposed != 0},
                       {"output_padding", spatial(output_padding)},
                       {"dtype", name_of(dtype)},
                       {"layout", channels_last ? "channels_last" : "contiguous"},
                       {"alignments", Shape{alignment[operands()[0]], alignment[operands()[1]]}},
                       {"deterministic", deterministic != 0},
                       {"allow_tf32", allow_tf32 != 0},
                       {"pass", name_of(pass)},
                       {"bias", has_bias()}});
}

}  // namespace convscope
