#include "ctl/plan/bounds.hpp"

#include <algorithm>
#include <deque>

namespace agentgpu::ctl::plan {
namespace {

// Takes one route's events in order of time, and keeps only those of the last deadline.
//
// Some best schedule is made of runs of consecutive events. So the fewest events that must be left out of
// the first n are one more than of the first n - 1, or as many as before some run that ends with event n.
class RouteSolver {
 public:
  RouteSolver(uint32_t min_batch, int64_t deadline_ns) : min_batch_(min_batch), deadline_ns_(deadline_ns) {}

  void add(int64_t time_ns) {
    ++events_;
    add_to_window(time_ns);

    latest_.push_back({time_ns, left_out_});
    drop_expired(latest_, time_ns);
    drop_expired(starts_, time_ns);
    if (latest_.size() == min_batch_) {
      count_latest();
      add_start(latest_.front());
      latest_.pop_front();
    }
    left_out_ = starts_.empty() ? left_out_ + 1 : std::min(left_out_ + 1, starts_.front().left_out);
  }

  [[nodiscard]] Bounds bounds() const {
    return {.fixed = fixed_ + window_cohort(), .exact = events_ - left_out_, .upper = upper_};
  }

 private:
  // An event as the first of a run.
  struct Start {
    int64_t time_ns;
    uint64_t left_out;  // Of the events before it, at best.
  };

  void add_to_window(int64_t time_ns) {
    if (deadline_ns_ == 0) return;
    if (time_ns - window_ns_ >= deadline_ns_) {
      fixed_ += window_cohort();
      window_ns_ = time_ns - time_ns % deadline_ns_;
      window_events_ = 0;
    }
    ++window_events_;
  }

  [[nodiscard]] uint64_t window_cohort() const { return window_events_ >= min_batch_ ? window_events_ : 0; }

  void drop_expired(std::deque<Start>& queue, int64_t now_ns) const {
    while (!queue.empty() && now_ns - queue.front().time_ns > deadline_ns_) queue.pop_front();
  }

  // The latest K all wait at this moment. U counts each of them once.
  void count_latest() {
    upper_ += std::min<uint64_t>(min_batch_, events_ - counted_until_);
    counted_until_ = events_;
  }

  // An older start that leaves out no fewer expires sooner, so it is never the better one.
  void add_start(const Start& start) {
    while (!starts_.empty() && starts_.back().left_out >= start.left_out) starts_.pop_back();
    starts_.push_back(start);
  }

  uint32_t min_batch_;
  int64_t deadline_ns_;
  uint64_t events_ = 0;

  uint64_t fixed_ = 0;  // In the windows before this one.
  int64_t window_ns_ = 0;
  uint64_t window_events_ = 0;

  uint64_t left_out_ = 0;
  std::deque<Start> latest_;  // Too recent to start a run of K.
  std::deque<Start> starts_;  // Of runs that could end now. The best is first.

  uint64_t upper_ = 0;
  uint64_t counted_until_ = 0;
};

}  // namespace

std::vector<Bounds> solve_each_route(const Load& load, uint32_t min_batch, int64_t deadline_ns) {
  std::vector<RouteSolver> solvers(load.routes.size(), RouteSolver(min_batch, deadline_ns));
  for (const Event& event : load.events) solvers[event.route].add(event.time_ns);
  std::vector<Bounds> bounds(solvers.size());
  std::ranges::transform(solvers, bounds.begin(), &RouteSolver::bounds);
  return bounds;
}

Bounds solve(const Load& load, uint32_t min_batch, int64_t deadline_ns) {
  Bounds sum{};
  for (const Bounds& route : solve_each_route(load, min_batch, deadline_ns)) {
    sum.fixed += route.fixed;
    sum.exact += route.exact;
    sum.upper += route.upper;
  }
  return sum;
}

}  // namespace agentgpu::ctl::plan
