// Every route, by name. The build fills this from python/convscope/values/routes.py.
#pragma once

#include <map>
#include <set>

#include "kernels/common/route.h"

namespace convscope {

struct Registry {
  struct Entry {
    Route route;
    bool uses_cublas;
  };

  void add(const std::string& name, Route route, bool uses_cublas) {
    TORCH_CHECK(routes.try_emplace(name, Entry{std::move(route), uses_cublas}).second,
                "two routes are named ", name);
  }

  std::map<std::string, Entry> routes;
  std::set<std::string> retired;  // which saved picks may still name
};

// Exported, so that a route which was compiled apart can be added before any is used.
[[gnu::visibility("default")]] Registry& registry();

}  // namespace convscope
