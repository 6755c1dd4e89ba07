// Reads and checks the `shape` and `changes` records, for recovery and for `history`.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "core/durable/decoder.hpp"

namespace agentgpu::core {

// What the changes of like steps have in common.
struct Shape {
  static Shape from(Decoder record) {
    using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
    const auto fields = record.numbers<kShapeFields>();
    const auto most_vars = static_cast<int64_t>(limits::kVars);
    Shape shape{.from_state = fields[kShapeFrom],
                .to_state = fields[kShapeTo],
                .cause = static_cast<shm::Cause>(narrow<uint8_t>(fields[kShapeCause], kLastCause)),
                .reason = static_cast<shm::Reason>(narrow<uint8_t>(fields[kShapeReason])),
                .name = narrow<shm::Name>(fields[kShapeName]),
                .flags = narrow<uint16_t>(fields[kShapeFlags]),
                .enters = fields[kEnters] != 0,
                .answers = fields[kAnswers] != 0,
                .has_seq = fields[kBringsSeq] != 0,
                .rule_count = narrow<uint8_t>(fields[kShapeRules], limits::kMoves + 1),
                .field_count = narrow<uint8_t>(fields[kEventFields], limits::kFields),
                .word_count = narrow<uint8_t>(fields[kOtherWords], device::kSessionWordsMax - most_vars)};
    shape.ranks.resize(std::min<size_t>(shape.rule_count, bytecode::kTrailRules));
    shape.vars.resize(narrow<size_t>(fields[kChangedVars], most_vars));
    record.read(shape.ranks);
    record.read(shape.vars);
    return shape;
  }

  int64_t from_state;  // As stored.
  int64_t to_state;
  shm::Cause cause;
  shm::Reason reason;
  shm::Name name;
  uint16_t flags;
  bool enters;
  bool answers;
  bool has_seq;
  uint8_t rule_count;
  uint8_t field_count;
  uint8_t word_count;  // After the vars.
  std::vector<int64_t> ranks = {};
  std::vector<int64_t> vars = {};  // That changed, by their place in the declaration.
};

class StoredChange {
 public:
  // Takes the next change off a `changes` record. `shapes` are those of its block so far.
  void read(Decoder& record, std::span<const Shape> shapes) {
    record.read(fields_);
    const Shape& shape = shapes[narrow<size_t>(fields_[record::kShapeNumber], std::ssize(shapes) - 1)];
    record.read(std::span(values_).first(shape.field_count + shape.vars.size() + shape.word_count));
  }

  int64_t operator[](record::ChangeField field) const { return fields_[field]; }
  [[nodiscard]] uint64_t run(const Clock& clock) const {
    return clock.last_run - static_cast<uint64_t>(fields_[record::kChangeRunsAgo]);
  }

  [[nodiscard]] std::span<const int64_t> event_fields(const Shape& shape) const {
    return std::span(values_).first(shape.field_count);
  }
  [[nodiscard]] std::span<const int64_t> vars(const Shape& shape) const {
    return std::span(values_).subspan(shape.field_count, shape.vars.size());
  }
  [[nodiscard]] std::span<const int64_t> other_words(const Shape& shape) const {
    return std::span(values_).subspan(shape.field_count + shape.vars.size(), shape.word_count);
  }

 private:
  std::array<int64_t, record::kChangeFields> fields_{};
  std::array<int64_t, Decoder::kNumbersMax> values_{};
};

}  // namespace agentgpu::core
