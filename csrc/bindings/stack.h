// Reads this thread's Python stack in place: no GIL, no frame objects, no reference counts.
//
// That is safe because the thread is inside our call, so its frames and their locals cannot change.
// It needs the interpreter's private layout, and so is limited to the versions it is tested on.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030D0000
#define CONVSCOPE_READS_RAW_FRAMES 1
#include <internal/pycore_frame.h>
#endif

namespace convscope {

// Calls visit(code, first argument or null, offset of the running instruction), innermost frame
// first, until that returns false. Returns false if this Python's frames cannot be read.
// Code for which `skips` holds is not even read, since each lies on a page of its own.
template <class Skips, class Visit>
bool visit_raw_frames([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] Skips skips,
                      [[maybe_unused]] Visit visit) {
#ifdef CONVSCOPE_READS_RAW_FRAMES
  for (auto* frame = thread->cframe->current_frame; frame; frame = frame->previous) {
    auto* const code = reinterpret_cast<PyObject*>(frame->f_code);
    if (skips(code) || _PyFrame_IsIncomplete(frame)) continue;
    PyObject* first = frame->f_code->co_argcount ? frame->localsplus[0] : nullptr;
    const int offset = _PyInterpreterFrame_LASTI(frame) * static_cast<int>(sizeof(_Py_CODEUNIT));
    if (!visit(code, first, offset)) break;
  }
  return true;
#else
  return false;
#endif
}

}  // namespace convscope
