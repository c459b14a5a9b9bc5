#include "record/jump_slot.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace convscope {
namespace {

#if defined(__x86_64__)
constexpr unsigned kJumpSlot = R_X86_64_JUMP_SLOT, kAddressSlot = R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
constexpr unsigned kJumpSlot = R_AARCH64_JUMP_SLOT, kAddressSlot = R_AARCH64_GLOB_DAT;
#else
#error "convscope supports x86-64 and AArch64"
#endif

std::optional<dl_phdr_info> find_library(std::string_view name) {
  struct SlotSearch {
    std::string_view name;
    std::optional<dl_phdr_info> found;
  } search{name, std::nullopt};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        auto& s = *static_cast<SlotSearch*>(data);
        if (std::string_view(info->dlpi_name).ends_with(s.name)) s.found = *info;
        return s.found ? 1 : 0;
      },
      &search);
  return search.found;
}

bool in_segment(const dl_phdr_info& library, ElfW(Word) type, uintptr_t address) {
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    const uintptr_t start = library.dlpi_addr + segment.p_vaddr;
    if (segment.p_type == type && address >= start && address < start + segment.p_memsz)
      return true;
  }
  return false;
}

uintptr_t dynamic_value(const dl_phdr_info& library, ElfW(Sxword) tag) {
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + segment.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
  }
  return 0;
}

template <class T>
const T* dynamic_table(const dl_phdr_info& library, ElfW(Sxword) tag) {
  // glibc relocates these addresses when it loads the library; other loaders do not.
  const uintptr_t value = dynamic_value(library, tag);
  return reinterpret_cast<const T*>(value < library.dlpi_addr ? value + library.dlpi_addr : value);
}

// A call goes through a jump slot. In code built with -fno-plt, as conda-forge's is, it goes
// through the slot that holds the function's address, which is listed among the data relocations.
std::vector<void**> find_slots(const dl_phdr_info& library, const char* name, bool is_own) {
  const auto* symbols = dynamic_table<ElfW(Sym)>(library, DT_SYMTAB);
  const auto* names = dynamic_table<char>(library, DT_STRTAB);
  const auto relocations = [&](ElfW(Sxword) table, ElfW(Sxword) bytes) {
    return std::span(dynamic_table<ElfW(Rela)>(library, table),
                     dynamic_value(library, bytes) / sizeof(ElfW(Rela)));
  };
  // The relative ones come first. They are nearly all of a large library's, and name no symbol.
  const auto data = relocations(DT_RELA, DT_RELASZ).subspan(dynamic_value(library, DT_RELACOUNT));
  std::vector<void**> slots;
  for (const auto& table : {relocations(DT_JMPREL, DT_PLTRELSZ), data}) {
    for (const auto& relocation : table) {
      const auto type = ELF64_R_TYPE(relocation.r_info);
      if (type != kJumpSlot && type != kAddressSlot) continue;
      // A library that defines the function itself has a copy of its own, which is not ours.
      const auto& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if ((symbol.st_shndx != SHN_UNDEF) == is_own &&
          std::strcmp(names + symbol.st_name, name) == 0) {
        slots.push_back(reinterpret_cast<void**>(library.dlpi_addr + relocation.r_offset));
      }
    }
  }
  return slots;
}

bool write_slot(const dl_phdr_info& library, void** slot, void* value) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(slot), page_size = sysconf(_SC_PAGESIZE);
  void* const page = reinterpret_cast<void*>(address - address % page_size);
  // The loader protects whole pages only, so a page that the segment does not fill stays writable.
  const bool read_only = in_segment(library, PT_GNU_RELRO, address | (page_size - 1));
  if (read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot, value, __ATOMIC_SEQ_CST);
  if (read_only) mprotect(page, page_size, PROT_READ);
  return true;
}

}  // namespace

bool redirect_import(const char* library_name, const char* symbol, void* hook, void** original,
                     bool is_own) {
  const auto library = find_library(library_name);
  if (!library) return false;
  const std::vector<void**> slots = find_slots(*library, symbol, is_own);
  // A slot that points into its own library still holds the lazy resolver, which would undo the
  // redirection if it were called.
  const auto resolved = std::ranges::find_if(slots, [&](void** slot) {
    return *slot != hook && !in_segment(*library, PT_LOAD, reinterpret_cast<uintptr_t>(*slot));
  });
  if (resolved != slots.end()) *original = **resolved;
  return !slots.empty() &&
         std::ranges::all_of(slots, [&](void** slot) { return write_slot(*library, slot, hook); });
}

}  // namespace convscope
