// Ownership and typed attributes for the descriptors of cuDNN's graph API.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/errors.h"

namespace convscope {

using RawDescriptor = cudnnBackendDescriptor_t;
using Attribute = cudnnBackendAttributeName_t;
using AttributeType = cudnnBackendAttributeType_t;

class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);
  Descriptor(Descriptor&& other) noexcept : raw_(std::exchange(other.raw_, nullptr)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  void set(Attribute name, AttributeType type, int64_t count, const void* values);
  void set(Attribute name, int64_t value) { set(name, CUDNN_TYPE_INT64, 1, &value); }
  void set(Attribute name, const std::vector<int64_t>& values);
  void set(Attribute name, const Descriptor& child);
  void set(Attribute name, const std::vector<Descriptor>& children);
  void finalize(const char* step);

  RawDescriptor raw() const { return raw_; }

 private:
  RawDescriptor raw_ = nullptr;
};

// The readers take raw descriptors, so that they also serve for those that PyTorch owns.

template <class T>
std::vector<T> read_values(RawDescriptor from, Attribute name, AttributeType type, int64_t most) {
  std::vector<T> values(most);
  int64_t count = 0;
  check(cudnnBackendGetAttribute(from, name, type, most, &count, values.data()), "attribute");
  values.resize(std::min(count, most));
  return values;
}

int64_t read_integer(RawDescriptor from, Attribute name);
std::string read_text(RawDescriptor from, Attribute name);

// With `most` negative, asks cuDNN how many there may be.
std::vector<Descriptor> read_children(RawDescriptor from, Attribute name,
                                      cudnnBackendDescriptorType_t type, int64_t most);
Descriptor read_child(RawDescriptor from, Attribute name, cudnnBackendDescriptorType_t type);

}  // namespace convscope
