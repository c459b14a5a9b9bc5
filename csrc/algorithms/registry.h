// Every route, by name. The build fills this from python/convscope/values/routes.py.
#pragma once

#include <map>
#include <set>

#include "kernels/common/route.h"

namespace convscope {

struct Registry {
  void add(const std::string& name, Route route, bool uses_cublas) {
    route.uses_cublas = uses_cublas;
    TORCH_CHECK(routes.try_emplace(name, std::move(route)).second, "two routes are named ", name);
  }

  std::map<std::string, Route> routes;
  std::set<std::string> retired;  // which saved picks may still name
};

// A route that was compiled apart can be added before any is used.
Registry& registry();

}  // namespace convscope
