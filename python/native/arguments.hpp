// From Python's objects to keys and integers. Any of this may run the caller's code, such as `__index__`.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "agentgpu/agentgpu.hpp"

namespace agentgpu::python {

namespace nb = nanobind;

[[noreturn]] void refuse(const std::string& cause);

// A short repr, for messages.
std::string shown(nb::handle object);

// Valid while `text` lives. `what` names it in a refusal.
std::string_view utf8_of(nb::handle text, const char* what);

struct Key {
  Session session;
  nb::object text;  // Exactly a str, so that letting go of it runs no code.
};

Key to_key(nb::handle key);

// What an integer argument may be, and what a refusal calls it.
struct Range {
  const char* what;
  int64_t min = 0;
  int64_t max = std::numeric_limits<uint32_t>::max();
  nb::handle name{};  // Of a field or a var.

  static Range wide(const char* what, nb::handle name = {}) {
    return {what, std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max(), name};
  }
};

inline const Range kRun{"a run", 0, std::numeric_limits<int64_t>::max()};
inline const Range kTag{"a tag"};
inline const Range kCall{"a call"};
inline const Range kIndex{"an index"};

int64_t to_integer(nb::handle value, const Range& range);

// One integer for all items of a batch, or a sequence or buffer with one for each.
class Column {
 public:
  Column(nb::handle values, const Range& range);

  [[nodiscard]] bool is_constant() const { return is_constant_; }
  [[nodiscard]] bool fits(size_t items) const { return is_constant_ || values_.size() == items; }
  void must_fit(size_t items) const;
  int64_t operator[](size_t item) const { return values_[is_constant_ ? 0 : item]; }

 private:
  bool read_buffer(nb::handle values);
  void read_sequence(nb::handle values);

  Range range_;
  std::vector<int64_t> values_;
  bool is_constant_ = false;
};

// Calls `visit(name, value)` for each item of a mapping or of None.
template <typename Visit>
void for_each_item(nb::handle mapping, Visit visit) {
  if (mapping.is_none()) return;
  const nb::object dict = PyDict_CheckExact(mapping.ptr()) ? nb::borrow(mapping) : [&] {
    if (!nb::hasattr(mapping, "keys")) refuse("fields and vars must be a mapping, not " + shown(mapping));
    return nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(mapping);
  }();
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &name, &value) != 0;) {
    visit(nb::borrow(name), nb::borrow(value));
  }
}

// A copy, which no one can change while it is read.
nb::tuple to_tuple(nb::handle iterable);

// Adds the item's place in its batch to a refusal.
template <typename Convert>
auto at_item(size_t item, Convert convert) try {
  return convert();
} catch (const Error& error) {
  throw Error(error.code(), std::string("item ").append(std::to_string(item)).append(": ") + error.what());
}

}  // namespace agentgpu::python
