#include "tests/store/fixture.hpp"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "shm/protocol.hpp"
#include "store/schema.hpp"

namespace agentgpu::test {

namespace fs = std::filesystem;

TemporaryFolder::TemporaryFolder() : path_(fs::temp_directory_path() / "agentgpu-XXXXXX") {
  shm::checked(::mkdtemp(path_.data()) != nullptr ? 0 : -1, "cannot make a temporary folder");
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::map<std::string, std::string> TemporaryFolder::files() const {
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    if (!entry.is_regular_file()) continue;
    files[entry.path().lexically_relative(path_)] =
        (std::ostringstream() << std::ifstream(entry.path()).rdbuf()).str();
  }
  return files;
}

Host::Host(const TemporaryFolder& folder)
    : folder_(folder.path()), store_(std::in_place, folder_, journal::StorePosition{}) {}

store::FrameHandler& Host::handler_of(const store::Writer& writer) {
  return handlers_.try_emplace({writer.space, writer.id}, store(), writer).first->second;
}

std::string Host::carry_out(const store::Writer& writer, std::string_view frame) {
  return handler_of(writer).carry_out(frame, now_ms);
}

void Host::end(const store::Writer& writer) {
  handler_of(writer).end();
  handlers_.erase({writer.space, writer.id});
}

void Host::restart() {
  const journal::Pairing& pairing = store().pairing();
  const journal::StorePosition journal{pairing.folder, pairing.start, pairing.store_commits, 1};
  handlers_.clear();
  store_.emplace(folder_, journal);
}

void Host::collect_garbage() {
  while (store().collect_garbage()) {
  }
  store().commit();
}

int64_t Host::bytes_in_tables() {
  int64_t labels = 0;
  for (store::Rows runs = store().reading().query("SELECT labels FROM runs"); runs.next();)
    labels += std::ssize(shm::labels_in(runs.bytes(0)));
  return store()
             .reading()
             .integer(
                 "SELECT (SELECT total(? + length(CAST(key AS BLOB))) FROM keys) + "
                 " (SELECT total(? + length(CAST(reason AS BLOB)) + length(labels)) FROM runs) +"
                 " (SELECT total(? + length(CAST(name AS BLOB)) + length(data)) FROM payloads)",
                 store::kKeyRowBytes, store::kRunRowBytes, store::kPayloadRowBytes)
             .value() +
         labels * store::kLabelRowBytes;
}

void Handle::submit(const std::vector<Request>& requests) {
  std::vector<agentgpu_request> views;
  views.reserve(requests.size());
  for (const auto& [kind, key, name, data, number, flags] : requests)
    views.push_back(
        {key.data(), name.data(), data.data(), key.size(), name.size(), data.size(), number, kind, flags});
  batch = client::Batch(views, batch.end_number());
}

void Handle::step() {
  const std::string reply = send();
  host_.store().commit();
  batch.take_reply(reply);
}

Answers Handle::finish() {
  while (!batch.is_done()) step();
  Answers answers;
  for (const agentgpu_answer& one : batch.answers()) {
    answers.push_back({one.request, one.kind, std::string(one.name, one.name_bytes),
                       std::string(static_cast<const char*>(one.data), one.data_bytes), one.number});
  }
  return answers;
}

Answers Handle::carry_out(const std::vector<Request>& requests) {
  submit(requests);
  return finish();
}

std::string raw_operation(shm::Operation kind, uint8_t flags, std::string_view key, std::string_view name,
                          std::string_view data, int64_t number) {
  const shm::OperationHead head{kind,
                                flags,
                                static_cast<uint8_t>(key.size()),
                                static_cast<uint8_t>(name.size()),
                                static_cast<uint32_t>(data.size()),
                                number};
  return std::string(shm::as_body(head)).append(key).append(name).append(data);
}

std::string raw_frame(uint64_t first, std::string_view operations, bool resumes) {
  const shm::FrameHead head{static_cast<uint32_t>(operations.size()), resumes ? 1U : 0U, first};
  return std::string(shm::as_body(head)).append(operations);
}

}  // namespace agentgpu::test
