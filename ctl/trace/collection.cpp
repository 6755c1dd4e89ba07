#include "ctl/trace/collection.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>

#include "ctl/output/text.hpp"
#include "ctl/trace/input.hpp"
#include "ctl/trace/limits.hpp"
#include "ctl/trace/merge.hpp"

namespace agentgpu::ctl::trace {
namespace {

static_assert(kRecordsMax <= size_t{1} << Observation::kOutcomeBits);
static_assert(kCountMax < Observation::kUnknown);

bool is_row(const Observation& observation) { return observation.origin == Origin::kRow; }

bool is_dropped(const Observation& observation) { return observation.origin == Origin::kDropped; }

Slice<Observation> without_rows(const Slice<Observation>& sorted) {
  return {sorted.begin(), std::find_if(sorted.begin(), sorted.end(), is_row)};
}

std::optional<uint32_t> if_known(uint32_t count) {
  return count != Observation::kUnknown ? std::optional(count) : std::nullopt;
}

// Gives each session its place in `order` as its number.
void renumber(const std::vector<uint32_t>& order, std::deque<Observation>& observations,
              std::deque<Link>& links) {
  std::vector<uint32_t> places(order.size());
  for (uint32_t place = 0; place < order.size(); ++place) places[order[place]] = place;
  for (Observation& observation : observations) observation.session = places[observation.session];
  for (Link& link : links) link.session = places[link.session];
}

// And then by id.
void sort_by_session(std::deque<Observation>& observations, std::deque<Link>& links) {
  std::sort(observations.begin(), observations.end(), [](const Observation& a, const Observation& b) {
    if (a.session != b.session) return a.session < b.session;
    return std::tuple(is_row(a), a.id, b.end_ns) < std::tuple(is_row(b), b.id, a.end_ns);
  });
  std::sort(links.begin(), links.end(), [](const Link& a, const Link& b) {
    return std::pair(a.session, a.id) < std::pair(b.session, b.id);
  });
}

template <typename Item>
Slice<Item> leading(const Slice<Item>& items, uint32_t session) {
  return {items.begin(), std::find_if(items.begin(), items.end(),
                                      [=](const Item& item) { return item.session != session; })};
}

template <typename Item>
Slice<Item> all_of(std::deque<Item>& items) {
  return {items.begin(), items.end()};
}

// As its row would be read, so that a trace and its CSV give the same events.
void round_as_printed(Observation& call) {
  if (is_row(call)) return;
  call.end_ns = (call.end_ns + 500) / 1000 * 1000;
  call.file = 0;
}

// Rows that are alike in one file are calls that ended together. In another file they are the same calls
// again.
class Repeats {
 public:
  bool is_repeat(const Observation& call) {
    if (call.end_ns != time_ns_) files_.clear();
    time_ns_ = call.end_ns;
    const auto first =
        files_.try_emplace({call.outcome, call.input_tokens, call.output_tokens}, call.file).first;
    return first->second != call.file;
  }

 private:
  int64_t time_ns_ = 0;
  std::map<std::array<uint32_t, 3>, uint32_t> files_;
};

}  // namespace

void Collection::note_start(uint32_t session, int64_t time_ns) {
  if (session >= starts_ns_.size()) starts_ns_.resize(session + 1, INT64_MAX);
  starts_ns_[session] = std::min(starts_ns_[session], time_ns);
}

void Collection::add_span(const SpanRecord& span) {
  const bool is_call = span.role == Role::kModelCall;
  const bool has_trace = !span.trace_id.text().empty();
  if (!is_call) notes_.count(Note::kOtherSpan);
  if (!has_trace && span.conversation.empty()) {
    if (is_call) throw BadRecord("the model call that ends here has no trace id");
    return;
  }

  CallRecord call = span.call;
  call.session = has_trace ? sessions_.number(span.trace_id) : sessions_.number(span.conversation);
  const int64_t start_ns = call.start_ns.value_or(INT64_MAX);
  note_start(call.session, start_ns);
  check_room();
  if (has_trace && !span.conversation.empty()) {
    const uint32_t conversation = sessions_.number(span.conversation);
    note_start(conversation, start_ns);
    conversations_.add_to_trace(call.session, conversation, start_ns);
    if (span.role != Role::kOther && call.id != 0)
      conversations_.add_to_span(call.session, call.id, conversation);
  }
  if (span.role == Role::kOther && call.id != 0 && call.parent != 0)
    links_.push_back({call.session, call.id, call.parent});
  if (is_call) add_call(call);
}

void Collection::add_conversation(uint32_t trace, std::string_view name) {
  conversations_.add_to_trace(trace, sessions_.number(name), INT64_MIN);
}

void Collection::add_call(const CallRecord& call) {
  const int64_t end_ns = call.end_ns.value_or(-1);
  const int64_t start_ns = call.start_ns.value_or(std::max<int64_t>(end_ns, 0));
  if (end_ns < start_ns) return notes_.count(Note::kUnfinished);
  note_start(call.session, start_ns);

  const size_t hash = call.response_id.empty() ? 0 : std::hash<std::string_view>()(call.response_id) | 1;
  Observation observation{};
  observation.id = call.id;
  observation.parent = call.parent;
  observation.end_ns = end_ns;
  observation.duration_us = static_cast<uint32_t>(std::min<int64_t>((end_ns - start_ns) / 1000, UINT32_MAX));
  observation.session = call.session;
  observation.response = static_cast<uint32_t>(hash);
  observation.input_tokens = call.input_tokens.value_or(Observation::kUnknown);
  observation.output_tokens = call.output_tokens.value_or(Observation::kUnknown);
  observation.evidence = call.output.evidence();
  add(observation, call.output.route(), call.output.tool_calls());
}

void Collection::add_log(uint32_t session, uint64_t span, const Output& output,
                         std::optional<uint32_t> input_tokens, std::optional<uint32_t> output_tokens) {
  Observation observation{};
  observation.parent = span;
  observation.session = session;
  observation.input_tokens = input_tokens.value_or(Observation::kUnknown);
  observation.output_tokens = output_tokens.value_or(Observation::kUnknown);
  observation.evidence = output.evidence();
  observation.origin = Origin::kLog;
  add(observation, output.route(), output.tool_calls());
}

void Collection::add_row(uint32_t file, std::string_view session, const Call& call) {
  Observation observation{};
  observation.id = call.line;
  observation.end_ns = call.time_ns;
  observation.session = sessions_.number(session);
  observation.file = file;
  observation.input_tokens = call.input_tokens.value_or(Observation::kUnknown);
  observation.output_tokens = call.output_tokens.value_or(Observation::kUnknown);
  observation.origin = Origin::kRow;
  add(observation, call.route, call.tool_calls.value_or(Observation::kUnknown));
}

void Collection::check_room() const {
  if (std::max(observations_.size() + links_.size(), conversations_.spans()) >= kRecordsMax)
    throw BadRecord("more spans and calls than the limit of " + grouped(kRecordsMax));
}

void Collection::add(Observation observation, std::string_view route, uint32_t tool_calls) {
  check_room();
  std::string outcome(reinterpret_cast<const char*>(&tool_calls), sizeof tool_calls);
  outcome += checked_name(route);
  observation.outcome = outcomes_.number(outcome) % (1U << Observation::kOutcomeBits);
  observations_.push_back(observation);
}

// Spans are merged first, since their ids only hold within their traces.
void Collection::regroup() {
  sort_by_session(observations_, links_);
  Slice<Observation> rest = all_of(observations_);
  Slice<Link> links = all_of(links_);
  while (rest.size() > 0) {
    const uint32_t trace = rest[0].session;
    const Slice<Observation> own = leading(rest, trace);
    links.first =
        std::find_if(links.begin(), links.end(), [=](const Link& link) { return link.session >= trace; });
    merge(without_rows(own), leading(links, trace), notes_);
    rest.first = own.end();
  }
  links_.clear();
  std::erase_if(observations_, is_dropped);
  conversations_.regroup(observations_, starts_ns_);
}

uint64_t Collection::drain(const CallVisitor& visit) {
  const bool is_regrouped = !conversations_.empty();
  if (is_regrouped) regroup();
  for (Observation& call : observations_) {
    if (call.origin == Origin::kTimed) call.end_ns -= starts_ns_[call.session];
  }
  starts_ns_ = std::vector<int64_t>();  // The sort needs the room.
  const std::vector<uint32_t> order = sessions_.sorted();
  renumber(order, observations_, links_);
  sort_by_session(observations_, links_);
  uint64_t total = 0;
  for (uint32_t place = 0; place < order.size(); ++place) {
    const Slice<Observation> observations = leading(all_of(observations_), place);
    const Slice<Link> links = leading(all_of(links_), place);
    is_regrouped ? merge_twins(without_rows(observations), notes_)
                 : merge(without_rows(observations), links, notes_);
    const uint64_t count = emit(observations, order[place], visit);
    if (count == 0 && !conversations_.is_absorbed(order[place])) notes_.count(Note::kEmptySession);
    total += count;
    // What the visitor keeps can then reuse the memory.
    observations_.erase(observations.begin(), observations.end());
    links_.erase(links.begin(), links.end());
  }
  return total;
}

uint64_t Collection::emit(Slice<Observation> observations, uint32_t session, const CallVisitor& visit) {
  observations.last = std::remove_if(observations.begin(), observations.end(), is_dropped);
  if (observations.size() == 0) return 0;
  std::for_each(observations.begin(), observations.end(), round_as_printed);
  std::sort(observations.begin(), observations.end(), [](const Observation& a, const Observation& b) {
    return std::tie(a.end_ns, a.file, b.duration_us, a.id) < std::tie(b.end_ns, b.file, a.duration_us, b.id);
  });

  const std::string name = sessions_.name(session);
  const bool has_one_file =
      std::all_of(observations.begin(), observations.end(),
                  [&](const Observation& call) { return call.file == observations[0].file; });
  Repeats repeats;
  uint64_t count = 0;
  for (const Observation& call : observations) {
    if (!has_one_file && repeats.is_repeat(call)) {
      notes_.count(Note::kDuplicate);
      continue;
    }
    if (!is_row(call) && call.evidence == Evidence::kNone) notes_.count(Note::kNoOutput);
    if (call.evidence == Evidence::kUnnamedTool) notes_.count(Note::kUnnamedTool);
    visit(name, call_of(call));
    ++count;
  }
  return count;
}

Call Collection::call_of(const Observation& observation) const {
  const std::string_view outcome = outcomes_[observation.outcome];
  uint32_t tool_calls = 0;
  std::memcpy(&tool_calls, outcome.data(), sizeof tool_calls);
  return {.time_ns = observation.end_ns,
          .route = std::string(outcome.substr(sizeof tool_calls)),
          .input_tokens = if_known(observation.input_tokens),
          .output_tokens = if_known(observation.output_tokens),
          .tool_calls = if_known(tool_calls),
          .line = is_row(observation) ? observation.id : 0};
}

}  // namespace agentgpu::ctl::trace
