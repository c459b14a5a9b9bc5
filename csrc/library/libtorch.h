// libtorch has no stable binary interface, so this library serves only the build it was made for.
#pragma once

#include <string>

namespace convscope {

// Empty if the libtorch in this process is that one. It calls nothing of torch's.
std::string why_libtorch_is_foreign();

}  // namespace convscope
