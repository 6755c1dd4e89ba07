#include "python/native/link.hpp"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "python/native/arguments.hpp"

namespace agentgpu::python {
namespace {

uint32_t forks = 0;
const int kWatchError = ::pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

uint32_t fork_count() { return forks; }

Link::Link(const std::string& socket) {
  if (kWatchError != 0) {
    throw std::system_error(kWatchError, std::generic_category(), "cannot watch for forks");
  }
  const nb::gil_scoped_release released;
  client_.emplace(socket);
}

// `call` does not throw.
template <typename Call>
auto Link::without_gil(Call call) {
  lent_at_forks_ = forks;
  is_lent_ = true;
  const nb::gil_scoped_release released;
  const auto result = call();
  is_lent_ = false;
  is_lent_.notify_all();
  return result;
}

void Link::await_return() {
  if (lent_at_forks_ != forks) is_lent_ = false;  // That thread is the parent's.
  while (is_lent_) {
    const nb::gil_scoped_release released;
    is_lent_.wait(true);
  }
}

void Link::recover() {
  for (await_return(); client_ && forks_ != forks; await_return()) {
    // A child's first call connects, and may block.
    detail::checked(without_gil([&] { return agentgpu_submit(client_->get(), nullptr, 0); }));
    forks_ = forks;
  }
  if (!client_) throw Error(AGENTGPU_ERROR_CLOSED, "this client has disconnected");
}

std::optional<Client> Link::take() {
  await_return();
  return std::exchange(client_, std::nullopt);
}

Name Link::number_of(nb::handle text, const char* what) {
  if (PyUnicode_CheckExact(text.ptr())) {
    if (PyObject* known = PyDict_GetItemWithError(numbers_.ptr(), text.ptr())) {
      return static_cast<Name>(PyLong_AsLong(known));
    }
  }
  const std::string bytes(utf8_of(text, "a name"));
  const nb::str plain(bytes.data(), bytes.size());  // `text` may be an enum's member.
  if (numbers_.contains(plain)) return nb::cast<Name>(numbers_[plain]);

  // A miss may wait for a daemon that is restarting.
  agentgpu_client* const client = enter();
  const Name name = without_gil([&] { return agentgpu_find_name(client, bytes.c_str()); });
  if (name == 0 || bytes.find('\0') != std::string::npos) {
    refuse(std::string("unknown ") + what + ' ' + shown(plain) + ": no loaded program uses that name");
  }
  numbers_[plain] = name;
  return name;
}

// Only this one, since a restart drops a client that has asked for a name which it frees.
void Link::learn_new(Name name) {
  const char* const bytes = agentgpu_name_text(client_->get(), name);
  PyObject* const text = PyUnicode_InternFromString(bytes);
  if (text == nullptr) throw nb::python_error();
  if (name >= texts_.size()) texts_.resize(name + 1);
  texts_[name] = nb::steal(text);
}

std::optional<Name> Link::learned_number_of(nb::handle text) const {
  const std::string_view wanted = utf8_of(text, "a name");
  const auto found = std::find_if(texts_.begin() + 1, texts_.end(), [&](nb::handle known) {
    return known.is_valid() && utf8_of(known, "a name") == wanted;
  });
  return found == texts_.end() ? std::nullopt : std::optional(static_cast<Name>(found - texts_.begin()));
}

}  // namespace agentgpu::python
