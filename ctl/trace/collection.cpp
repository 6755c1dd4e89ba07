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

static_assert(kRecordsMax <= size_t{1} << Sighting::kOutcomeBits);
static_assert(kCountMax < Sighting::kUnknown);

bool is_row(const Sighting& sighting) { return sighting.origin == Origin::kRow; }

std::optional<uint32_t> if_known(uint32_t count) {
  return count != Sighting::kUnknown ? std::optional(count) : std::nullopt;
}

// Renumbers the sessions by their place in `order`, and sorts by that and then by id.
void sort_by_session(const std::vector<uint32_t>& order, std::deque<Sighting>& sightings,
                     std::deque<Link>& links) {
  std::vector<uint32_t> places(order.size());
  for (uint32_t place = 0; place < order.size(); ++place) places[order[place]] = place;
  for (Sighting& sighting : sightings) sighting.session = places[sighting.session];
  for (Link& link : links) link.session = places[link.session];

  std::sort(sightings.begin(), sightings.end(), [](const Sighting& a, const Sighting& b) {
    if (a.session != b.session) return a.session < b.session;
    return std::tuple(is_row(a), a.id, b.end_ns) < std::tuple(is_row(b), b.id, a.end_ns);
  });
  std::sort(links.begin(), links.end(), [](const Link& a, const Link& b) {
    return std::pair(a.session, a.id) < std::pair(b.session, b.id);
  });
}

template <typename Item>
Slice<Item> leading(std::deque<Item>& items, uint32_t session) {
  return {items.begin(), std::find_if(items.begin(), items.end(),
                                      [=](const Item& item) { return item.session != session; })};
}

// As its row would be read, so that a trace and its CSV give the same events.
void round_as_printed(Sighting& call) {
  if (is_row(call)) return;
  call.end_ns = (call.end_ns + 500) / 1000 * 1000;
  call.file = 0;
}

// Rows that are alike in one file are calls that ended together. In another file they are the same calls
// again.
class Repeats {
 public:
  bool is_repeat(const Sighting& call) {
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

void Collection::saw(uint32_t session, int64_t time_ns) {
  if (session >= starts_ns_.size()) starts_ns_.resize(session + 1, INT64_MAX);
  starts_ns_[session] = std::min(starts_ns_[session], time_ns);
}

void Collection::add_call(const Report& report) {
  const int64_t end_ns = report.end_ns.value_or(-1);
  const int64_t start_ns = report.start_ns.value_or(std::max<int64_t>(end_ns, 0));
  if (end_ns < start_ns) return notes_.count(Note::kUnfinished);
  saw(report.session, start_ns);

  const size_t hash = report.response_id.empty() ? 0 : std::hash<std::string_view>()(report.response_id) | 1;
  Sighting sighting{};
  sighting.id = report.id;
  sighting.parent = report.parent;
  sighting.end_ns = end_ns;
  sighting.duration_us = static_cast<uint32_t>(std::min<int64_t>((end_ns - start_ns) / 1000, UINT32_MAX));
  sighting.session = report.session;
  sighting.response = static_cast<uint32_t>(hash);
  sighting.input_tokens = report.input_tokens.value_or(Sighting::kUnknown);
  sighting.output_tokens = report.output_tokens.value_or(Sighting::kUnknown);
  sighting.evidence = report.output.evidence();
  add(sighting, report.output.route(), report.output.tool_calls());
}

void Collection::add_log(uint32_t session, uint64_t span, const Output& output,
                         std::optional<uint32_t> input_tokens, std::optional<uint32_t> output_tokens) {
  Sighting sighting{};
  sighting.parent = span;
  sighting.session = session;
  sighting.input_tokens = input_tokens.value_or(Sighting::kUnknown);
  sighting.output_tokens = output_tokens.value_or(Sighting::kUnknown);
  sighting.evidence = output.evidence();
  sighting.origin = Origin::kLog;
  add(sighting, output.route(), output.tool_calls());
}

void Collection::add_row(uint32_t file, std::string_view session, const Call& call) {
  Sighting sighting{};
  sighting.id = call.line;
  sighting.end_ns = call.time_ns;
  sighting.session = sessions_.number(session);
  sighting.file = file;
  sighting.input_tokens = call.input_tokens.value_or(Sighting::kUnknown);
  sighting.output_tokens = call.output_tokens.value_or(Sighting::kUnknown);
  sighting.origin = Origin::kRow;
  add(sighting, call.route, call.tool_calls.value_or(Sighting::kUnknown));
}

void Collection::add_link(const Link& link) {
  check_room();
  links_.push_back(link);
}

void Collection::check_room() const {
  if (sightings_.size() + links_.size() >= kRecordsMax)
    throw BadRecord("more spans and calls than the limit of " + grouped(kRecordsMax));
}

void Collection::add(Sighting sighting, std::string_view route, uint32_t tool_calls) {
  check_room();
  std::string outcome(reinterpret_cast<const char*>(&tool_calls), sizeof tool_calls);
  outcome += checked_name(route);
  sighting.outcome = outcomes_.number(outcome) % (1U << Sighting::kOutcomeBits);
  sightings_.push_back(sighting);
}

uint64_t Collection::drain(const CallVisitor& visit) {
  for (Sighting& call : sightings_) {
    if (call.origin == Origin::kTimed) call.end_ns -= starts_ns_[call.session];
  }
  starts_ns_ = std::vector<int64_t>();  // The sort needs the room.
  const std::vector<uint32_t> order = sessions_.sorted();
  sort_by_session(order, sightings_, links_);
  uint64_t total = 0;
  for (uint32_t place = 0; place < order.size(); ++place) {
    const Slice<Sighting> sightings = leading(sightings_, place);
    const Slice<Link> links = leading(links_, place);
    merge({sightings.begin(), std::find_if(sightings.begin(), sightings.end(), is_row)}, links, notes_);
    const uint64_t count = emit(sightings, order[place], visit);
    if (count == 0) notes_.count(Note::kEmptySession);
    total += count;
    // What the visitor keeps can then reuse the memory.
    sightings_.erase(sightings.begin(), sightings.end());
    links_.erase(links.begin(), links.end());
  }
  return total;
}

uint64_t Collection::emit(Slice<Sighting> sightings, uint32_t session, const CallVisitor& visit) {
  sightings.last = std::remove_if(sightings.begin(), sightings.end(),
                                  [](const Sighting& call) { return call.origin == Origin::kDropped; });
  if (sightings.size() == 0) return 0;
  std::for_each(sightings.begin(), sightings.end(), round_as_printed);
  std::sort(sightings.begin(), sightings.end(), [](const Sighting& a, const Sighting& b) {
    return std::tie(a.end_ns, a.file, b.duration_us, a.id) < std::tie(b.end_ns, b.file, a.duration_us, b.id);
  });

  const std::string name = sessions_.name(session);
  const bool has_one_file = std::all_of(sightings.begin(), sightings.end(),
                                        [&](const Sighting& call) { return call.file == sightings[0].file; });
  Repeats repeats;
  uint64_t count = 0;
  for (const Sighting& call : sightings) {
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

Call Collection::call_of(const Sighting& sighting) const {
  const std::string_view outcome = outcomes_[sighting.outcome];
  uint32_t tool_calls = 0;
  std::memcpy(&tool_calls, outcome.data(), sizeof tool_calls);
  return {.time_ns = sighting.end_ns,
          .route = std::string(outcome.substr(sizeof tool_calls)),
          .input_tokens = if_known(sighting.input_tokens),
          .output_tokens = if_known(sighting.output_tokens),
          .tool_calls = if_known(tool_calls),
          .line = is_row(sighting) ? sighting.id : 0};
}

}  // namespace agentgpu::ctl::trace
