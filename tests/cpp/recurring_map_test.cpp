#include "aten/recurring_map.h"

#include <random>

#include "expect.h"

TEST(a_recurring_map_answers_as_a_plain_one_whatever_the_order) {
  std::mt19937 random(0);
  convscope::RecurringMap<int, int> ours;
  std::map<int, int> plain;
  int key = 0;
  for (int turn = 0; turn < 20'000; ++turn) {
    key = (random() % 8 ? key + 1 : random()) % 40;
    if (random() % 500 == 0) ours.clear(), plain.clear();
    if (random() % 4 == 0) ours[key] = plain[key] = turn;
    const int* found = ours.find(key);
    EXPECT(plain.contains(key) ? found && *found == plain[key] : !found);
    EXPECT(ours.size() == plain.size());
  }
}

TEST(a_recurring_map_expects_what_followed_last_time) {
  convscope::RecurringMap<char, char> map;
  for (const char key : std::string("abcac")) map[key] = key;
  EXPECT(*map.expected() == 'a');
  map.find('a');
  EXPECT(*map.expected() == 'c');
  map.clear();
  EXPECT(!map.expected());
}
