// The texts of the keys that a decision may still come for, since a decision has only the hash.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::python {

namespace nb = nanobind;

// A key stays while an input for it is unanswered, or while the client may own a session of it that isn't
// over. Nothing here runs Python code.
//
// The table is flat, with linear probing, so that a batch can fetch its entries ahead. With many sessions,
// waiting for them would take more time than all else.
class Keys {
 public:
  void note_input(const Input& input, nb::handle text);
  void note_inputs(std::span<const Input> inputs, std::span<const nb::object> texts);

  void prefetch(std::span<const Decision> decisions) const;
  // Gives the key's text, which is empty if it isn't known.
  nb::object note_decision(const Decision& decision);

  [[nodiscard]] size_t unanswered() const { return unanswered_; }

 private:
  struct alignas(32) Entry {
    Session session{};
    nb::object text;  // Null in a free entry.
    uint32_t unanswered = 0;
    uint32_t until_claim : 29 = 0;  // Answers up to that of the last open, resume or disown, in order.
    uint32_t disowns : 1 = 0;       // It is the third.
    uint32_t is_owned : 1 = 0;
    uint32_t is_blank : 1 = 0;  // The text is empty, until an input brings the real one.
  };

  static constexpr size_t kEntriesMin = 64;

  [[nodiscard]] size_t mask() const { return entries_.size() - 1; }
  [[nodiscard]] size_t home_of(Session session) const { return session.low & mask(); }
  // Where the session is, or would go.
  [[nodiscard]] size_t place_of(Session session) const;
  void note_answer(Entry& entry, const Decision& decision);
  void erase(size_t place);
  void resize(size_t entries);

  std::vector<Entry> entries_ = std::vector<Entry>(kEntriesMin);  // A power of two, and half free or more.
  size_t used_ = 0;
  size_t unanswered_ = 0;
};

}  // namespace agentgpu::python
