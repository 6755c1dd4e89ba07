// The module `agentgpu._native`. agentgpu/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <poll.h>

#include <exception>
#include <filesystem>
#include <string>

#include "python/native/connection.hpp"
#include "python/native/store.hpp"

namespace agentgpu::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

const char* class_name_of(int code) {
  switch (code) {
    case AGENTGPU_ERROR_INVALID: return "InvalidError";
    case AGENTGPU_ERROR_NO_DAEMON: return "NoDaemonError";
    case AGENTGPU_ERROR_VERSION: return "VersionError";
    case AGENTGPU_ERROR_FULL: return "FullError";
    case AGENTGPU_ERROR_CLOSED: return "ClosedError";
    default: return "Error";
  }
}

void translate(const std::exception_ptr& failure, void* errors) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    const nb::object type = nb::handle(static_cast<PyObject*>(errors)).attr(class_name_of(error.code()));
    PyErr_Format(type.ptr(), "%s", error.what());  // This replaces what isn't UTF-8, as a path may not be.
  }
}

nb::tuple load_text(const Path& socket, const Path& file, nb::handle text, bool if_absent) {
  const std::string_view bytes = utf8_of(text, "a program");
  agentgpu_loaded loaded{};
  {
    const nb::gil_scoped_release released;
    const auto request = if_absent ? agentgpu_load_if_absent : agentgpu_load;
    detail::checked(request(socket.c_str(), file.c_str(), bytes.data(), bytes.size(), &loaded));
  }
  return nb::make_tuple(nb::str(loaded.program), loaded.version);
}

std::vector<Listed> list_sessions(const Path& socket, bool ownerless) {
  const nb::gil_scoped_release released;
  return list(ownerless ? Which::kOwnerless : Which::kAll, socket);
}

void bind_listed(nb::module_& module) {
  nb::class_<Listed>(module, "Listed", nb::is_final())
      .def_ro("key", &Listed::key)
      .def_ro("run", &Listed::run)
      .def_ro("program", &Listed::program)
      .def_ro("version", &Listed::version)
      .def_ro("state", &Listed::state)
      .def_ro("final", &Listed::is_final)
      .def_ro("owned", &Listed::is_owned)
      .def("__repr__", [](const Listed& self) {
        return nb::str("Listed(key={!r}, program={!r}, state={!r})")
            .format(self.key, self.program, self.state);
      });
}

bool is_readable(int descriptor) {
  pollfd wanted{.fd = descriptor, .events = POLLIN, .revents = 0};
  return poll(&wanted, 1, 0) != 0;
}

void bind_finder(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<OrphanFinder>(module, "OrphanFinder", nb::is_final())
      .def(
          "__init__",
          [](OrphanFinder* self, const Path& socket) {
            const nb::gil_scoped_release released;
            new (self) OrphanFinder(socket);
          },
          "socket"_a)
      .def("has_news", &OrphanFinder::has_news, Released())
      .def("list", &OrphanFinder::list, Released());
}

void bind_connection(nb::module_& module) {
  const auto none = [](const char* name) { return nb::arg(name) = nb::none(); };
  nb::class_<Connection>(module, "Connection")
      .def(
          "__init__", [](Connection* self, const Path& socket) { new (self) Connection(socket); }, "socket"_a)
      .def("open", &Connection::open, "key"_a, "program"_a, none("vars"), "keep"_a = false, "tag"_a = 0,
           "child"_a = false, "tell_close"_a = false)
      .def("event", &Connection::event, "key"_a, "event"_a, none("fields"), "run"_a = 0, "call"_a = 0,
           "index"_a = 0, "tag"_a = 0, none("seq"))
      .def("answer", &Connection::answer, "decision"_a, "event"_a, none("fields"), none("index"), none("tag"))
      .def("resume", &Connection::resume, "key"_a, "run"_a = 0, "tag"_a = 0, "if_ownerless"_a = false,
           "tell_close"_a = false)
      .def("disown", &Connection::disown, "key"_a, "run"_a = 0, "call"_a = 0, "tag"_a = 0)
      .def("idle", &Connection::idle, "key"_a, "run"_a = 0, "call"_a = 0, "tag"_a = 0)
      .def("close", &Connection::close, "key"_a, "run"_a = 0, "tag"_a = 0)
      .def("inspect", &Connection::inspect, "key"_a, "tag"_a = 0)
      .def("serve", &Connection::serve, "queue"_a, "capacity"_a, "tag"_a = 0)
      .def("open_many", &Connection::open_many, "keys"_a, "program"_a, none("vars"), "keep"_a = false,
           none("tags"), "child"_a = false)
      .def("event_many", &Connection::event_many, "sessions"_a, "event"_a, none("fields"), none("tags"))
      .def("answer_many", &Connection::answer_many, "batch"_a, "event"_a, none("fields"))
      .def("close_many", &Connection::close_many, "sessions"_a, none("tags"))
      .def("poll", &Connection::poll)
      .def("poll_list", &Connection::poll_list)
      .def("poll_few", &Connection::poll_few)
      .def_prop_ro("shards", &Connection::shards)
      .def_prop_ro("unanswered", &Connection::unanswered)
      .def_prop_ro("backlog", &Connection::backlog)
      .def("knows", &Connection::knows, "name"_a)
      .def("arm", &Connection::arm)
      .def("fileno", &Connection::fileno)
      .def("disconnect", &Connection::disconnect);
}

void bind(nb::module_& module) {
  // A daemon thread may well hold a connection until the process ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate, nb::module_::import_("agentgpu.errors").release().ptr());
  bind_decision(module);
  bind_batch(module);
  bind_listed(module);
  bind_finder(module);
  bind_connection(module);
  bind_store(module);
  module.def("load", load_text, "socket"_a, "file"_a, "text"_a, "if_absent"_a = false);
  module.def("is_readable", is_readable, "descriptor"_a);
  module.def("sessions", list_sessions, "socket"_a, "ownerless"_a);
  module.def(
      "check_key", [](nb::handle key) { to_key(key); }, "key"_a);
}

}  // namespace
}  // namespace agentgpu::python

NB_MODULE(_native, module) { agentgpu::python::bind(module); }
