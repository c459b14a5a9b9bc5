#include "library/libtorch.h"

#include <link.h>

#include <span>
#include <string_view>

#include "core/json_reader.h"

namespace convscope {
namespace {

// python/convscope/native/stamp.py writes this, and finds it again in the binary.
constexpr std::string_view kStamp =
#include "stamp.inc"
    ;

}  // namespace

std::string why_libtorch_is_foreign() {
  struct Loaded {
    std::string path = "missing";
    double code_bytes = 0;
  } loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        if (!std::string_view(info->dlpi_name).ends_with("/libtorch_cpu.so")) return 0;
        Loaded& found = *static_cast<Loaded*>(data);
        found.path = info->dlpi_name;
        for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
          if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X))
            found.code_bytes += segment.p_memsz;
        }
        return 1;
      },
      &loaded);
  const JsonValue stamp = JsonValue::parse(kStamp.substr(kStamp.find('{')));
  if (stamp.at("code_bytes").number == loaded.code_bytes) return "";
  return "libconvscope.so was built for torch " + *stamp.at("torch").text +
         ", and this program has another libtorch, " + loaded.path +
         ". Build it for that one, with `convscope build --library FOLDER --libtorch FOLDER`.";
}

}  // namespace convscope
