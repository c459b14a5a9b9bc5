#include "cudnn/catalog.h"

#include <dlfcn.h>

#include <fstream>
#include <sstream>

#include "expect.h"

using namespace convscope;

static int lists_fetched = 0;

// Stands between our code and the real cuDNN, to count.
extern "C" cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                      cudnnBackendDescriptor_t* descriptor) {
  static const auto real = reinterpret_cast<decltype(&cudnnBackendCreateDescriptor)>(
      dlsym(RTLD_NEXT, "cudnnBackendCreateDescriptor"));
  lists_fetched += type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR;
  return real(type, descriptor);
}

TEST(a_nearby_id_is_built_or_refused_without_fetching_a_list) {
  std::stringstream properties;
  properties << std::ifstream(samples_folder + "/../../python/convscope/gpus/h200.json").rdbuf();
  properties.str(R"({"memoryBusWidth": 6016,)" + properties.str().substr(1));
  const auto catalog_at = [&](const char* input) {
    const Problem problem = Problem::parse(
        {{"input", input}, {"weight", "64,64,3,3"}, {"padding", "1"}, {"dtype", "float16"}});
    return Catalog(problem, Target::described_by(properties.str()), 90);
  };
  const auto builds = [&](const std::string& id, bool at_once) {
    Selector selector = Selector::parse(id, true);
    selector.at_once = at_once;
    lists_fetched = 0;
    try {
      return catalog_at("8,64,40,56").build(selector)->id.text() == id;
    } catch (const Refused&) {
      return false;
    }
  };
  const std::string picked = catalog_at("8,64,56,56").build(Selector())->id.text();
  EXPECT(builds(picked, true) && lists_fetched == 0, picked);
  for (const char* id : {"eng0_k2=999", "eng999"}) {
    EXPECT(!builds(id, true) && lists_fetched == 0, id);
    EXPECT(!builds(id, false) && lists_fetched > 0, id);
  }
}
