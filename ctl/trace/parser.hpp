// JSON through YAJL, in memory that depends on the largest record and not on the file.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "ctl/trace/input.hpp"
#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

// An object at the top of a file, or one that only arrays and envelopes' keys lead to.
struct Record {
  Value value;
  Value envelope;    // The object that it is in, as far as that is read.
  bool is_listed;    // In an array, or at the top of the file.
  bool is_envelope;  // Of records that have been seen, and are gone from it.
};

// Reads any number of JSON values, however they are laid out in lines. Each record is forgotten once
// `on_record` has seen it. A syntax error or a `BadRecord` is thrown with the file and place.
void for_each_record(Input& input, bool (*is_envelope)(uint64_t key),
                     const std::function<void(const Record&)>& on_record);

// JSON that a string holds, as far as it is well-formed: exporters cut long attributes short.
class Embedded {
 public:
  explicit Embedded(std::string_view text);

  [[nodiscard]] Value value() const { return tree_.nodes.empty() ? Value() : Value(tree_, 0); }
  [[nodiscard]] bool is_whole() const { return is_whole_; }

 private:
  JsonTree tree_;
  bool is_whole_;
};

}  // namespace agentgpu::ctl::trace
