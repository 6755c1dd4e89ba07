// Limits the number of metric series whose labels are names that users chose.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace agentgpu::daemon {

// The first `kNamesMax` names get a series each, and the rest share one. A name keeps its series for a while
// after it has gone, so that a stream of new programs can't make a stream of new series.
template <typename Value>
class SeriesTable {
 public:
  using Name = std::pair<std::string, std::string>;  // A namespace, and a name in it.
  struct Series {
    Value value{};
    int64_t seen_ns = 0;
  };

  static constexpr size_t kNamesMax = 100;
  static constexpr int64_t kLingerNs = 3'600'000'000'000;

  Value& at(const Name& name, int64_t now_ns) {
    static const Name kOther{"(other)", "(other)"};  // Like no namespace, and no route.
    const bool fits = series_.contains(name) || series_.size() - series_.count(kOther) < kNamesMax;
    Series& series = series_[fits ? name : kOther];
    series.seen_ns = now_ns;
    return series.value;
  }

  // For gauges, which are summed anew for each scrape.
  void zero() {
    for (auto& [name, series] : series_) series.value = {};
  }

  void expire(int64_t now_ns) {
    std::erase_if(series_, [=](const auto& entry) { return now_ns - entry.second.seen_ns > kLingerNs; });
  }

  [[nodiscard]] const std::map<Name, Series>& all() const { return series_; }

 private:
  std::map<Name, Series> series_;
};

}  // namespace agentgpu::daemon
