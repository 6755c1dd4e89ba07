#include "ctl/trace/merge.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "ctl/trace/limits.hpp"

namespace agentgpu::ctl::trace {
namespace {

bool is_live(const Observation& call) { return call.origin == Origin::kTimed; }
bool has_failed(const Observation& call) { return call.evidence == Evidence::kFailure; }

// Layers disagree on cached or reasoning tokens, so one count that differs proves nothing.
bool are_different_calls(const Observation& one, const Observation& other) {
  const auto differ = [](uint32_t a, uint32_t b) {
    return a != b && std::max(a, b) != Observation::kUnknown;
  };
  const bool share_response = one.response != 0 && one.response == other.response;
  return !share_response && differ(one.input_tokens, other.input_tokens) &&
         differ(one.output_tokens, other.output_tokens);
}

// Two libraries that watch one request, where only one of them may see the response's id.
bool look_alike(const Observation& one, const Observation& other) {
  const bool overlap = one.start_ns() < other.end_ns && other.start_ns() < one.end_ns;
  return overlap && (one.response == 0 || other.response == 0) &&
         one.output_tokens != Observation::kUnknown && one.output_tokens == other.output_tokens &&
         one.input_tokens == other.input_tokens;
}

void fill_from(Observation& call, const Observation& other) {
  if (other.evidence > call.evidence) {
    call.evidence = other.evidence;
    call.outcome = other.outcome;
  }
  if (call.input_tokens == Observation::kUnknown) call.input_tokens = other.input_tokens;
  if (call.output_tokens == Observation::kUnknown) call.output_tokens = other.output_tokens;
  if (call.response == 0) call.response = other.response;
}

template <typename Item>
auto find_id(const Slice<Item>& items, uint64_t id) {
  const auto found =
      std::partition_point(items.begin(), items.end(), [id](const Item& item) { return item.id < id; });
  return found != items.end() && found->id == id ? found : items.end();
}

class Merger {
 public:
  Merger(const Slice<Observation>& calls, const Slice<Link>& links, Notes& notes)
      : calls_(calls), links_(links), notes_(notes) {}

  void run() {
    drop_copies();
    attach_logs();
    std::vector<uint32_t> order = all_calls();
    unwrap_all(order);
    drop_twins(order);
  }

  void run_without_ids() {
    std::vector<uint32_t> order = all_calls();
    drop_twins(order);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  [[nodiscard]] std::vector<uint32_t> all_calls() const {
    std::vector<uint32_t> indices(calls_.size());
    std::iota(indices.begin(), indices.end(), 0);
    return indices;
  }

  void drop(Observation& call, Note reason) {
    call.origin = Origin::kDropped;
    notes_.count(reason);
  }

  // The first of each id stays, and that is the one that `find_id` finds.
  void drop_copies() {
    Observation* first = nullptr;
    for (Observation& call : calls_) {
      if (call.id == 0) continue;
      if (first != nullptr && first->id == call.id) {
        fill_from(*first, call);
        drop(call, Note::kDuplicate);
      } else {
        first = &call;
      }
    }
  }

  void attach_logs() {
    for (Observation& log : calls_) {
      if (log.origin != Origin::kLog) continue;
      log.origin = Origin::kDropped;
      const auto span = log.parent != 0 ? find_id(calls_, log.parent) : calls_.end();
      if (span != calls_.end()) {
        fill_from(*span, log);
      } else {
        notes_.count(Note::kStrayLog);
      }
    }
  }

  // Caches and test servers give one id to many responses, so twins must also overlap in time.
  void drop_twins(std::span<uint32_t> group) {
    const auto rank = [this](uint32_t index) {
      const Observation& call = calls_[index];
      return std::tuple(call.response, call.start_ns(), -call.end_ns, index);
    };
    const auto may_be_twin = [this](uint32_t index) {
      return is_live(calls_[index]) && calls_[index].response != 0;
    };
    group = {group.begin(), std::partition(group.begin(), group.end(), may_be_twin)};
    std::ranges::sort(group, {}, rank);
    Observation* first = nullptr;
    for (const uint32_t index : group) {
      Observation& call = calls_[index];
      const bool is_twin = first != nullptr && first->response == call.response &&
                           (call.start_ns() < first->end_ns || call.end_ns == first->end_ns);
      if (is_twin) {
        fill_from(*first, call);
        drop(call, Note::kDuplicate);
      } else {
        first = &call;
      }
    }
  }

  // The nearest model call above this one. Tools and agents have no link, so the search ends there.
  [[nodiscard]] uint32_t wrapper_of(const Observation& call) const {
    uint64_t parent = call.parent;
    for (int step = 0; parent != 0 && parent != call.id && step < kAncestorsMax; ++step) {
      if (const auto outer = find_id(calls_, parent); outer != calls_.end())
        return static_cast<uint32_t>(outer - calls_.begin());
      const auto link = find_id(links_, parent);
      parent = link != links_.end() ? link->parent : 0;
    }
    return kNone;
  }

  // From the inside out, the calls with one wrapper at a time.
  void unwrap_all(std::span<uint32_t> order) {
    std::vector<uint32_t> wrappers;
    wrappers.reserve(calls_.size());
    for (const Observation& call : calls_) wrappers.push_back(is_live(call) ? wrapper_of(call) : kNone);
    if (std::ranges::all_of(wrappers, [](uint32_t wrapper) { return wrapper == kNone; })) return;

    std::vector<uint8_t> depths(calls_.size());
    for (const uint32_t index : order) {
      for (uint32_t at = wrappers[index]; at != kNone && depths[index] < kAncestorsMax; at = wrappers[at])
        ++depths[index];
    }
    std::ranges::sort(order, {}, [&](uint32_t index) { return std::pair(-depths[index], wrappers[index]); });

    is_loop_.resize(calls_.size());
    while (!order.empty() && wrappers[order.front()] != kNone) {
      const uint32_t wrapper = wrappers[order.front()];
      size_t count = 1;
      while (count < order.size() && wrappers[order[count]] == wrapper) ++count;
      if (is_live(calls_[wrapper])) unwrap(wrapper, order.first(count));
      order = order.subspan(count);
    }
  }

  // A wrapper is one call with its attempts, of which at most one succeeds. With more it is an agent's loop.
  void unwrap(uint32_t wrapper, std::span<uint32_t> inner) {
    drop_twins(inner);
    Observation& outer = calls_[wrapper];
    const auto drop_as_loop = [&] {
      is_loop_[wrapper] = true;
      drop(outer, Note::kLoop);
    };
    std::optional<Observation> success;
    const Observation* failure = nullptr;
    for (const uint32_t index : inner) {
      const Observation& call = calls_[index];
      if (is_loop_[index]) return drop_as_loop();
      if (!is_live(call)) continue;
      if (has_failed(call)) {
        failure = &call;
      } else if (!success) {
        success = call;
      } else if (look_alike(*success, call)) {
        fill_from(*success, call);
      } else {
        return drop_as_loop();
      }
    }

    if (success) {
      if (are_different_calls(outer, *success)) return;
      fill_from(outer, *success);
    } else if (failure != nullptr && outer.evidence == Evidence::kNone &&
               outer.output_tokens == Observation::kUnknown) {
      fill_from(outer, *failure);
    }
    for (const uint32_t index : inner) {
      if (is_live(calls_[index])) drop(calls_[index], Note::kWrapped);
    }
  }

  const Slice<Observation>& calls_;
  const Slice<Link>& links_;
  Notes& notes_;
  std::vector<bool> is_loop_;
};

}  // namespace

void merge(const Slice<Observation>& observations, const Slice<Link>& links, Notes& notes) {
  const bool is_alone = observations.size() == 1 && is_live(observations[0]);
  if (!is_alone) Merger(observations, links, notes).run();
}

void merge_twins(const Slice<Observation>& observations, Notes& notes) {
  if (observations.size() > 1) Merger(observations, {}, notes).run_without_ids();
}

}  // namespace agentgpu::ctl::trace
