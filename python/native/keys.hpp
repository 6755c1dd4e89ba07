// The texts of the keys that a decision may still come for, since a decision has only the hash.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <unordered_map>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::python {

namespace nb = nanobind;

// A key stays while an input for it is unanswered, or while the client may own a session of it that isn't
// over. Nothing here runs Python code.
class Keys {
 public:
  void note_input(const Input& input, nb::handle text) {
    Entry& entry = entries_[input.session];
    if (!entry.text.is_valid() || PyUnicode_GET_LENGTH(entry.text.ptr()) == 0) entry.text = nb::borrow(text);
    ++entry.unanswered;
    ++unanswered_;
    if (input.kind == AGENTGPU_OPEN || input.kind == AGENTGPU_RESUME) entry.until_claim = entry.unanswered;
  }

  // Gives the key's text, which is empty if it isn't known.
  nb::object note_decision(const Decision& decision) {
    if (decision.key_bytes != 0) return nb::str(decision.key, decision.key_bytes);
    const auto found = entries_.find(decision.session);
    if (found == entries_.end()) return nb::str("");
    Entry& entry = found->second;
    if ((decision.flags & AGENTGPU_NOTICE) == 0) note_answer(entry, decision);
    if (shows_end(decision)) entry.is_owned = false;
    nb::object text = entry.text;
    if (entry.unanswered == 0 && !entry.is_owned) entries_.erase(found);
    return text;
  }

  [[nodiscard]] size_t unanswered() const { return unanswered_; }

 private:
  struct Entry {
    nb::object text;
    uint32_t unanswered = 0;
    uint32_t until_claim = 0;  // Answers up to that of the last open or resume; they come in order.
    bool is_owned = false;
  };

  struct Hash {
    size_t operator()(const Session& session) const noexcept { return session.low; }
  };
  struct Equal {
    bool operator()(const Session& a, const Session& b) const { return a.low == b.low && a.high == b.high; }
  };

  void note_answer(Entry& entry, const Decision& decision) {
    --entry.unanswered;
    --unanswered_;
    if (entry.until_claim == 0) return;
    --entry.until_claim;
    entry.is_owned |= decision.status == AGENTGPU_APPLIED;
  }

  static bool shows_end(const Decision& decision) {
    const bool is_closed = decision.status == AGENTGPU_APPLIED && decision.state == 0;
    return (decision.flags & AGENTGPU_FINAL) != 0 || is_closed ||
           decision.reason == AGENTGPU_REASON_NO_SESSION;
  }

  std::unordered_map<Session, Entry, Hash, Equal> entries_;
  size_t unanswered_ = 0;
};

}  // namespace agentgpu::python
