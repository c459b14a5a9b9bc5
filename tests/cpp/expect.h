// The little that these tests need of a framework.
#pragma once

#include <cstdio>
#include <functional>
#include <map>
#include <string>

inline std::map<std::string, std::function<void()>> all_tests;
inline int failures = 0;
inline bool on_gpu = false;
inline std::string samples_folder, scratch_folder;

#define TEST(name)                                                        \
  static void name();                                                     \
  static const bool name##_added = all_tests.emplace(#name, name).second; \
  static void name()

#define EXPECT(condition, ...)                                             \
  do {                                                                     \
    if (!(condition)) {                                                    \
      ++failures;                                                          \
      std::printf("FAILED %s:%d: %s %s\n", __FILE__, __LINE__, #condition, \
                  std::string(__VA_ARGS__).c_str());                       \
    }                                                                      \
  } while (false)
