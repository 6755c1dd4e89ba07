#include "python/native/store.hpp"

#include <nanobind/stl/filesystem.h>

#include <filesystem>
#include <optional>
#include <vector>

#include "agentgpu/agentgpu_store.hpp"
#include "python/native/connection.hpp"

namespace agentgpu::python {
namespace {

class StoreConnection {
 public:
  StoreConnection(const std::filesystem::path& socket, Connection* connection) {
    const agentgpu_client* const client = connection != nullptr ? connection->enter() : nullptr;
    const nb::gil_scoped_release released;
    store_.emplace(socket, client);
  }

  void submit(const nb::list& requests) {
    std::vector<StoreRequest> batch;
    batch.reserve(requests.size());
    for (const nb::handle item : requests) {
      const auto fields = nb::cast<nb::tuple>(item);
      const auto data = nb::cast<nb::bytes>(fields[3]);
      const auto kind = nb::cast<uint16_t>(fields[0]);
      batch.push_back(store_request(static_cast<uint8_t>(kind), utf8_of(fields[1], "a key"),
                                    utf8_of(fields[2], "a payload's name"), {data.c_str(), data.size()},
                                    nb::cast<int64_t>(fields[4])));
      batch.back().flags = static_cast<uint8_t>(kind >> 8);
    }
    store().submit(batch);
  }

  nb::object poll() {
    const auto answers = store().wait({});
    if (!answers) return nb::none();
    nb::list found;
    for (const Answer& answer : *answers) {
      found.append(nb::make_tuple(answer.request, answer.kind, nb::str(answer.name, answer.name_bytes),
                                  nb::bytes(answer.data, answer.data_bytes), answer.number));
    }
    store().submit({});  // So that the library lets go of its copies.
    return found;
  }

  nb::object folder() {
    uint64_t device = 0;
    uint64_t inode = 0;
    if (agentgpu_store_folder(store().get(), &device, &inode) == 0) return nb::none();
    return nb::make_tuple(device, inode);
  }

  nb::object date_offset_ns() {
    int64_t offset_ns = 0;
    if (agentgpu_store_cluster(store().get(), &offset_ns) == 0) return nb::none();
    return nb::int_(offset_ns);
  }

  int fileno() { return store().fd(); }
  void disconnect() { store_.reset(); }

 private:
  Store& store() {
    if (!store_) throw Error(AGENTGPU_ERROR_CLOSED, "this connection to the store has been closed");
    return *store_;
  }

  std::optional<Store> store_;
};

}  // namespace

void bind_store(nb::module_& module) {
  nb::class_<StoreConnection>(module, "StoreConnection")
      .def(nb::init<const std::filesystem::path&, Connection*>(), nb::arg("socket"),
           nb::arg("client") = nb::none())
      .def("submit", &StoreConnection::submit, nb::arg("requests"))
      .def("poll", &StoreConnection::poll)
      .def_prop_ro("folder", &StoreConnection::folder)
      .def_prop_ro("date_offset_ns", &StoreConnection::date_offset_ns)
      .def("fileno", &StoreConnection::fileno)
      .def("disconnect", &StoreConnection::disconnect);
}

}  // namespace agentgpu::python
