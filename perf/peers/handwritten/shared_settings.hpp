// One copy of each combination of settings that some session has, by number.
#pragma once

#include <map>
#include <vector>

#include "perf/peers/handwritten/session.hpp"

namespace agentgpu::perf::handwritten {

class SharedSettings {
 public:
  const Settings& operator[](uint32_t number) const { return entries_[number].settings; }

  uint32_t acquire(const Settings& settings) {
    if (entries_[latest_].users == 0 || entries_[latest_].settings != settings)
      latest_ = find_or_add(settings);
    ++entries_[latest_].users;
    return latest_;
  }

  void release(uint32_t number) {
    if (--entries_[number].users != 0) return;
    numbers_.erase(entries_[number].settings);
    unused_.push_back(number);
  }

 private:
  struct alignas(128) Entry {
    Settings settings;
    uint32_t users = 0;
  };

  [[gnu::noinline]] uint32_t find_or_add(const Settings& settings) {
    if (const auto found = numbers_.find(settings); found != numbers_.end()) return found->second;
    if (unused_.empty()) {
      unused_.push_back(static_cast<uint32_t>(entries_.size()));
      entries_.emplace_back();
    }
    const uint32_t number = numbers_[settings] = unused_.back();
    unused_.pop_back();
    entries_[number].settings = settings;
    return number;
  }

  std::vector<Entry> entries_{1};
  std::vector<uint32_t> unused_{0};
  std::map<Settings, uint32_t> numbers_;
  uint32_t latest_ = 0;
};

}  // namespace agentgpu::perf::handwritten
