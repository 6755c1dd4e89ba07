#include "python/native/keys.hpp"

#include <utility>

namespace agentgpu::python {
namespace {

constexpr size_t kLookAhead = 8;

bool shows_end(const Decision& decision) {
  const bool is_closed = decision.status == AGENTGPU_APPLIED && decision.state == 0;
  return (decision.flags & AGENTGPU_FINAL) != 0 || is_closed || decision.reason == AGENTGPU_REASON_NO_SESSION;
}

}  // namespace

void Keys::note_input(const Input& input, nb::handle text) {
  if (2 * used_ >= entries_.size()) resize(2 * entries_.size());
  Entry& entry = entries_[place_of(input.session)];
  if (!entry.text.is_valid()) ++used_;
  if (!entry.text.is_valid() || entry.is_blank) {
    entry.session = input.session;
    entry.text = nb::borrow(text);
    entry.is_blank = PyUnicode_GET_LENGTH(text.ptr()) == 0;
  }
  ++entry.unanswered;
  ++unanswered_;
  if (input.kind == AGENTGPU_OPEN || input.kind == AGENTGPU_RESUME || input.kind == AGENTGPU_DISOWN) {
    entry.disowns = input.kind == AGENTGPU_DISOWN;
    entry.until_claim = entry.unanswered % (1U << 29);  // The backlog's limit keeps it far below that.
  }
}

void Keys::note_inputs(std::span<const Input> inputs, std::span<const nb::object> texts) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i + kLookAhead < inputs.size())
      __builtin_prefetch(&entries_[home_of(inputs[i + kLookAhead].session)]);
    note_input(inputs[i], texts[i]);
  }
}

void Keys::prefetch(std::span<const Decision> decisions) const {
  for (const Decision& decision : decisions) __builtin_prefetch(&entries_[home_of(decision.session)]);
  for (const Decision& decision : decisions) {
    __builtin_prefetch(entries_[place_of(decision.session)].text.ptr(), 1);
  }
}

nb::object Keys::note_decision(const Decision& decision) {
  if (decision.key_bytes != 0) return nb::str(decision.key, decision.key_bytes);
  const size_t place = place_of(decision.session);
  Entry& entry = entries_[place];
  if (!entry.text.is_valid()) return nb::str("");
  if ((decision.flags & AGENTGPU_NOTICE) == 0) note_answer(entry, decision);
  if (shows_end(decision)) entry.is_owned = 0;
  nb::object text = entry.text;
  if (entry.unanswered == 0 && !entry.is_owned) erase(place);
  return text;
}

void Keys::note_answer(Entry& entry, const Decision& decision) {
  --entry.unanswered;
  --unanswered_;
  if (entry.until_claim == 0) return;
  --entry.until_claim;
  if (decision.status == AGENTGPU_APPLIED) entry.is_owned = entry.until_claim > 0 || !entry.disowns;
}

size_t Keys::place_of(Session session) const {
  for (size_t place = home_of(session);; place = (place + 1) & mask()) {
    const Entry& entry = entries_[place];
    const bool matches = entry.session.low == session.low && entry.session.high == session.high;
    if (matches || !entry.text.is_valid()) return place;
  }
}

// Each later entry of the run moves back into the hole, unless that would put it before its home.
void Keys::erase(size_t place) {
  for (size_t next = (place + 1) & mask(); entries_[next].text.is_valid(); next = (next + 1) & mask()) {
    if (((next - home_of(entries_[next].session)) & mask()) < ((next - place) & mask())) continue;
    std::swap(entries_[place], entries_[next]);
    place = next;
  }
  entries_[place] = {};
  if (16 * --used_ < entries_.size() && entries_.size() > kEntriesMin) resize(entries_.size() / 2);
}

void Keys::resize(size_t entries) {
  for (Entry& entry : std::exchange(entries_, std::vector<Entry>(entries))) {
    if (entry.text.is_valid()) entries_[place_of(entry.session)] = std::move(entry);
  }
}

}  // namespace agentgpu::python
