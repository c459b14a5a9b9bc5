#include "cudnn/descriptor.h"

namespace convscope {
namespace {

std::vector<RawDescriptor> raw_descriptors(const std::vector<Descriptor>& descriptors) {
  std::vector<RawDescriptor> raws;
  for (const Descriptor& descriptor : descriptors) raws.push_back(descriptor.raw());
  return raws;
}

int64_t attribute_count(RawDescriptor from, Attribute name, AttributeType type) {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(from, name, type, 0, &count, nullptr), "attribute");
  return count;
}

}  // namespace

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  check(cudnnBackendCreateDescriptor(type, &raw_), "descriptor");
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(raw_, other.raw_);
  return *this;
}

Descriptor::~Descriptor() {
  if (raw_) cudnnBackendDestroyDescriptor(raw_);
}

void Descriptor::set(Attribute name, AttributeType type, int64_t count, const void* values) {
  check(cudnnBackendSetAttribute(raw_, name, type, count, values), "attribute");
}

void Descriptor::set(Attribute name, const std::vector<int64_t>& values) {
  set(name, CUDNN_TYPE_INT64, values.size(), values.data());
}

void Descriptor::set(Attribute name, const Descriptor& child) {
  set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &child.raw_);
}

void Descriptor::set(Attribute name, const std::vector<Descriptor>& children) {
  set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, children.size(), raw_descriptors(children).data());
}

void Descriptor::finalize(const char* step) { check(cudnnBackendFinalize(raw_), step); }

int64_t read_integer(RawDescriptor from, Attribute name) {
  int64_t value = 0, count = 0;
  check(cudnnBackendGetAttribute(from, name, CUDNN_TYPE_INT64, 1, &count, &value), "attribute");
  return value;
}

std::string read_text(RawDescriptor from, Attribute name) {
  auto letters =
      read_values<char>(from, name, CUDNN_TYPE_CHAR, attribute_count(from, name, CUDNN_TYPE_CHAR));
  letters.push_back('\0');
  return letters.data();
}

std::vector<Descriptor> read_children(RawDescriptor from, Attribute name,
                                      cudnnBackendDescriptorType_t type, int64_t most) {
  if (most < 0) most = attribute_count(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR);
  std::vector<Descriptor> children;
  if (most == 0) return children;
  // cuDNN fills descriptors that the caller made, and may fill fewer than it announced.
  for (int64_t i = 0; i < most; ++i) children.emplace_back(type);
  int64_t count = 0;
  check(cudnnBackendGetAttribute(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                                 raw_descriptors(children).data()),
        "attribute");
  children.erase(children.begin() + std::min(count, most), children.end());
  return children;
}

Descriptor read_child(RawDescriptor from, Attribute name, cudnnBackendDescriptorType_t type) {
  auto children = read_children(from, name, type, 1);
  if (children.empty()) throw Refused("cuDNN returned no descriptor");
  return std::move(children.front());
}

}  // namespace convscope
