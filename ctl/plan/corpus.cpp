#include "ctl/plan/corpus.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>

#include "ctl/output/progress.hpp"
#include "ctl/output/text.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {
namespace {

constexpr int64_t kYearNs = int64_t{365} * 86'400 * 1'000'000'000;

// Times count from a session's start. But no first call comes a year after that, so such a time is a date.
int64_t start_ns_of(const Corpus::Recording& recording) {
  return recording.front().time_ns > kYearNs ? recording.front().time_ns : 0;
}

// Von Neumann's method, with a mean of 1. It only compares integers, whereas `std::log` and the standard's
// distributions differ between libraries. A falling run from x has an odd length with probability e^-x.
double draw_exponential(std::mt19937_64& random) {
  for (uint32_t whole = 0;; ++whole) {
    const uint64_t first = random();
    bool is_odd = true;
    for (uint64_t last = first, next = random(); next < last; last = next, next = random()) is_odd = !is_odd;
    if (is_odd) return whole + static_cast<double>(first >> 11) * 0x1p-53;
  }
}

[[noreturn]] void refuse_size(double events) {
  throw std::runtime_error(fmt::format(
      "the load would have about {:.2g} events, and the limit is {}; lower --sessions or --duration", events,
      grouped(kEventsMax)));
}

// The sessions that follow one recording are a Poisson process of their own. Of that, only the stretches
// whose sessions make a call within the load are drawn, so the warm-up costs nothing.
class Arrivals {
 public:
  Arrivals(Load& load, double mean_gap_ns, uint64_t seed, uint64_t events)
      : load_(load), mean_gap_ns_(mean_gap_ns), random_(seed), progress_("Generating the load", events) {
    load.events.reserve(events + events / 16);
  }

  void add_sessions(const Corpus::Recording& recording) {
    const int64_t start_ns = start_ns_of(recording);
    const auto last_ns = static_cast<double>(recording.back().time_ns - start_ns);
    double age_ns = std::numeric_limits<double>::lowest();  // A session's, when the load begins.
    for (auto next = recording.begin(); next != recording.end();) {
      age_ns = std::max(age_ns, static_cast<double>(next->time_ns - start_ns - load_.duration_ns));
      age_ns = std::fma(draw_exponential(random_), mean_gap_ns_, age_ns);  // Some compilers would fuse it.
      if (age_ns > last_ns) return;
      const int64_t begin_ns = start_ns + static_cast<int64_t>(std::ceil(age_ns));
      while (next != recording.end() && next->time_ns < begin_ns) ++next;
      add_session({next, recording.end()}, begin_ns);
    }
  }

 private:
  // `begin_ns` is the recording's time at which the load begins.
  void add_session(std::span<const Corpus::Call> calls, int64_t begin_ns) {
    const size_t before = load_.events.size();
    for (const Corpus::Call& call : calls) {
      if (call.time_ns - begin_ns >= load_.duration_ns) break;
      load_.events.push_back({call.time_ns - begin_ns, call.route, load_.sessions});
    }
    if (load_.events.size() == before) return;
    if (++load_.sessions % 1024 == 0) progress_.update(load_.events.size());
    // A few huge recordings can take it far past the mean.
    if (load_.events.size() > kEventsMax + kEventsMax / 16)
      refuse_size(static_cast<double>(load_.events.size()));
  }

  Load& load_;
  double mean_gap_ns_;
  std::mt19937_64 random_;
  Progress progress_;
};

}  // namespace

Corpus::Corpus(std::vector<Recording> recordings, std::vector<std::string> routes)
    : recordings_(std::move(recordings)), routes_(std::move(routes)), calls_by_route_(routes_.size()) {
  for (const Recording& recording : recordings_) {
    calls_ += recording.size();
    length_ns_ += static_cast<double>(recording.back().time_ns - start_ns_of(recording));
    for (const Call& call : recording) ++calls_by_route_[call.route];
  }
}

// Sessions of one call each, 10,000 of them so that the shares are exact.
Corpus Corpus::primary() {
  constexpr int64_t kEventsPerSecond = 10'852;
  constexpr int64_t kLengthNs = int64_t{kPrimarySessions} * 1'000'000'000 / kEventsPerSecond;
  std::vector<uint32_t> counts{4798, 1802};
  counts.resize(70, 50);

  std::vector<Recording> recordings;
  std::vector<std::string> routes;
  for (uint32_t route = 0; route < counts.size(); ++route) {
    recordings.insert(recordings.end(), counts[route], Recording{{kLengthNs, route}});
    routes.push_back(fmt::format("route {}", route + 1));
  }
  return {std::move(recordings), std::move(routes)};
}

Load Corpus::as_recorded() const {
  if (calls_ > kEventsMax) {
    throw std::runtime_error(
        fmt::format("the traces hold {} calls, and the limit is {}", grouped(calls_), grouped(kEventsMax)));
  }
  Load load{.events = {}, .routes = routes_};
  load.events.reserve(calls_);
  for (const Recording& recording : recordings_) {
    for (const Call& call : recording) load.events.push_back({call.time_ns, call.route, load.sessions});
    ++load.sessions;
  }
  sort_by_time(load.events);
  load.duration_ns = load.events.back().time_ns - load.events.front().time_ns;
  return load;
}

void Corpus::check_size(uint32_t sessions, int64_t duration_ns) const {
  if (!has_length()) {
    throw std::runtime_error(
        "every recorded session ends as it starts, so no number of them makes a rate; for --sessions, "
        "time_s must count from each session's start");
  }
  const double events = events_per_ns(sessions) * static_cast<double>(duration_ns);
  if (events > kEventsMax) refuse_size(events);
}

Load Corpus::generate(uint32_t sessions, int64_t duration_ns, uint64_t seed) const {
  check_size(sessions, duration_ns);
  Load load{.events = {}, .routes = routes_, .duration_ns = duration_ns};
  const auto events = static_cast<uint64_t>(events_per_ns(sessions) * static_cast<double>(duration_ns));
  Arrivals arrivals(load, length_ns_ / sessions, seed, events);
  for (const Recording& recording : recordings_) arrivals.add_sessions(recording);
  sort_by_time(load.events);
  return load;
}

// Deals the events into slices of time that fit the cache, and sorts each. A steady load takes linear time.
void sort_by_time(std::vector<Event>& events) {
  constexpr size_t kSliceEvents = 2048;
  if (events.empty()) return;
  const auto [first, last] = std::ranges::minmax(events, {}, &Event::time_ns);
  const auto slices = events.size() / kSliceEvents + 1;
  const int64_t width_ns = (last.time_ns - first.time_ns) / static_cast<int64_t>(slices) + 1;
  const auto slice_of = [width_ns, first_ns = first.time_ns](const Event& event) {
    return (event.time_ns - first_ns) / width_ns;
  };

  std::vector<size_t> ends(slices + 1);  // Each slice's start, until the events are dealt.
  for (const Event& event : events) ++ends[slice_of(event) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Event> dealt(events.size());
  for (const Event& event : events) dealt[ends[slice_of(event)]++] = event;
  events = std::move(dealt);

  Progress progress("Sorting the events", events.size());
  size_t begin = 0;
  for (const size_t end : ends) {
    std::ranges::stable_sort(std::span(events).subspan(begin, end - begin), {}, &Event::time_ns);
    progress.update(begin = end);
  }
}

}  // namespace agentgpu::ctl::plan
