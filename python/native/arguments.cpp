#include "python/native/arguments.hpp"

#include <bit>
#include <cstring>
#include <memory>
#include <utility>

namespace agentgpu::python {
namespace {

std::string label_of(const Range& range) {
  return range.name.is_valid() ? std::string(range.what) + ' ' + shown(range.name) : range.what;
}

[[noreturn]] void refuse_integer(const Range& range, nb::handle value) {
  const std::string bounds = std::to_string(range.min) + " to " + std::to_string(range.max);
  refuse(label_of(range) + " must be " + (range.min < 0 ? "a 64-bit integer" : "an integer from " + bounds) +
         ", not " + shown(value));
}

template <typename Integer>
void copy_items(const Py_buffer& view, const Range& range, std::vector<int64_t>& values) {
  values.resize(view.shape[0]);
  for (size_t i = 0; i < values.size(); ++i) {
    Integer value;
    const Py_ssize_t offset = static_cast<Py_ssize_t>(i) * view.strides[0];
    std::memcpy(&value, static_cast<const char*>(view.buf) + offset, sizeof value);
    if (std::cmp_less(value, range.min) || std::cmp_greater(value, range.max)) {
      at_item(i, [&] { refuse_integer(range, nb::int_(+value)); });
    }
    values[i] = static_cast<int64_t>(+value);
  }
}

template <typename Signed>
auto copier(bool is_signed) {
  return is_signed ? copy_items<Signed> : copy_items<std::make_unsigned_t<Signed>>;
}

// Null unless the items are integers in this machine's byte order.
decltype(&copy_items<int64_t>) copier_for(const Py_buffer& view) {
  static_assert(std::endian::native == std::endian::little);
  std::string_view format = view.format != nullptr ? view.format : "B";
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  if (format.size() != 1 || format.find_first_of("bhilqnBHILQN?") != 0) return nullptr;
  const bool is_signed = format.find_first_of("bhilqn") == 0;
  switch (view.itemsize) {
    case 1: return copier<int8_t>(is_signed);
    case 2: return copier<int16_t>(is_signed);
    case 4: return copier<int32_t>(is_signed);
    case 8: return copier<int64_t>(is_signed);
    default: return nullptr;
  }
}

// A numpy array of no dimensions is a sequence, but has no length.
bool has_items(nb::handle values) {
  if (PySequence_Check(values.ptr()) == 0 || PyUnicode_Check(values.ptr())) return false;
  if (PySequence_Size(values.ptr()) >= 0) return true;
  PyErr_Clear();
  return false;
}

}  // namespace

void refuse(const std::string& cause) { throw Error(AGENTGPU_ERROR_INVALID, cause); }

std::string shown(nb::handle object) {
  const nb::object text = nb::steal(PyUnicode_FromFormat("%.80R", object.ptr()));
  const char* const bytes = text.is_valid() ? PyUnicode_AsUTF8(text.ptr()) : nullptr;
  if (bytes != nullptr) return bytes;
  PyErr_Clear();  // A huge int has no repr.
  return std::string("this ") + Py_TYPE(object.ptr())->tp_name;
}

std::string_view utf8_of(nb::handle text, const char* what) {
  if (!PyUnicode_Check(text.ptr())) refuse(std::string(what) + " must be a str, not " + shown(text));
  Py_ssize_t size = 0;
  const char* const bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (bytes != nullptr) return {bytes, static_cast<size_t>(size)};
  PyErr_Clear();
  refuse(std::string(what) + " must be UTF-8, not " + shown(text));
}

Key to_key(nb::handle key) {
  const std::string_view text = utf8_of(key, "a session's key");
  Session session;
  if (agentgpu_session_of(text.data(), text.size(), &session) != 0) {
    refuse(std::string(agentgpu_last_error()) + ", not " + std::to_string(text.size()));
  }
  return {session, PyUnicode_CheckExact(key.ptr()) ? nb::borrow(key) : nb::str(text.data(), text.size())};
}

int64_t to_integer(nb::handle value, const Range& range) {
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (integer == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
    PyErr_Clear();
    // numpy's bool has no `__index__`.
    if (std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.bool")) {
      return PyObject_IsTrue(value.ptr());
    }
    refuse_integer(range, value);
  }
  if (overflow != 0 || integer < range.min || integer > range.max) refuse_integer(range, value);
  return integer;
}

nb::tuple to_tuple(nb::handle iterable) {
  PyObject* const tuple = PySequence_Tuple(iterable.ptr());
  if (tuple == nullptr) throw nb::python_error();
  return nb::steal<nb::tuple>(tuple);
}

Column::Column(nb::handle values, const Range& range) : range_(range), is_constant_(!has_items(values)) {
  if (is_constant_) {
    values_.push_back(to_integer(values, range));
  } else if (!read_buffer(values)) {
    read_sequence(values);
  }
}

bool Column::read_buffer(nb::handle values) {
  if (PyObject_CheckBuffer(values.ptr()) == 0) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(values.ptr(), &view, PyBUF_RECORDS_RO) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  if (view.ndim != 1) refuse(label_of(range_) + " must have one dimension, not " + std::to_string(view.ndim));
  Py_buffer strided = view;
  if (view.strides == nullptr) strided.strides = &view.itemsize;  // As ctypes leaves them.
  const auto copy = copier_for(view);
  if (copy != nullptr) copy(strided, range_, values_);
  return copy != nullptr;
}

void Column::read_sequence(nb::handle values) {
  const nb::tuple items = to_tuple(values);
  values_.reserve(items.size());
  for (const nb::handle item : items) {
    values_.push_back(at_item(values_.size(), [&] { return to_integer(item, range_); }));
  }
}

void Column::must_fit(size_t items) const {
  if (fits(items)) return;
  refuse(label_of(range_) + " has " + std::to_string(values_.size()) + " values for a batch of " +
         std::to_string(items));
}

}  // namespace agentgpu::python
