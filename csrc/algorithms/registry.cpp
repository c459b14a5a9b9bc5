#include "algorithms/registry.h"

namespace convscope {

#include "registry.inc"  // defines add_routes

Registry& registry() {
  static Registry& all = add_routes(*new Registry);
  return all;
}

}  // namespace convscope
