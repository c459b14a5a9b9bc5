#pragma once

#include <c10/util/Exception.h>

namespace convscope {

// Swallows torch's warnings on this thread, while it lasts.
class SilentWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace convscope
