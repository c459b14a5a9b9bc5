#include "aten/algorithm.h"

#include "core/errors.h"

namespace convscope {

void refusing_on_failure(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    throw Refused("out of memory", Refused::Cause::OutOfMemory);
  } catch (const c10::Error& error) {
    throw Refused(error.msg().substr(0, error.msg().find('\n')), Refused::Cause::Fault);
  } catch (const DeviceFault& fault) {
    throw Refused(fault.what(), Refused::Cause::Fault);
  }
}

}  // namespace convscope
