#include "daemon/socket/requests.hpp"

#include <fmt/core.h>

#include "daemon/log.hpp"
#include "program/suggest.hpp"
#include "store/schema.hpp"

namespace agentgpu::daemon {
namespace {

constexpr size_t body_bytes_max(shm::MessageKind kind) {
  using enum shm::MessageKind;
  switch (kind) {
    case kLoad:
    case kLoadIfAbsent: return shm::kBodyBytesMax;
    case kAttach: return sizeof(shm::AttachBody);
    case kStore: return sizeof(shm::StoreBody);
    case kRelay: return sizeof(shm::RelayBody);
    case kUnload:
    case kSource: return sizeof(shm::VersionBody);
    default: return 0;
  }
}

void require_operator(const Caller& caller, std::string_view action) {
  if (caller.is_operator) return;
  throw Refused(shm::Refusal::kInvalid, fmt::format("only the daemon's user or root may {}", action));
}

Reply with_file(shm::Descriptor file, std::string_view body = {}) {
  Reply reply{.body = std::string(body)};
  reply.files.push_back(std::move(file));
  return reply;
}

}  // namespace

void check_magic(const shm::MessageHeader& header) {
  if (header.magic != shm::MessageHeader::kMagic)
    throw Refused(shm::Refusal::kInvalid, "that is not agentgpu's protocol");
}

void check_header(const shm::MessageHeader& header) {
  check_magic(header);
  if (header.version != shm::version_of(header.kind))
    throw Refused(shm::Refusal::kVersion, shm::version_mismatch(header.kind, header.version));
  if (header.body_bytes > body_bytes_max(header.kind)) {
    throw Refused(shm::Refusal::kInvalid,
                  fmt::format("a request of {} bytes is too long", header.body_bytes));
  }
}

Refused unknown_client() {
  return {shm::Refusal::kUnknownClient,
          "the daemon that is running now has no record of this client; it may have another state folder or "
          "number of shards, a backup, or no journal"};
}

Reply Requests::answer(shm::MessageKind kind, std::string_view body, const Caller& caller) {
  using enum shm::MessageKind;
  switch (kind) {
    case kBackup: return backup(caller);
    case kDrain: return drain(true, caller);
    case kStopDraining: return drain(false, caller);
    case kRecount: return recount(caller);
    case kRelay: return join_relay(body, caller);
    case kSource: return source(body, caller);
    case kStore: return open_store(body, caller);
    case kUnload: return unload(body, caller);
    case kView: return view(caller);
    default:
      throw Refused(shm::Refusal::kInvalid, fmt::format("unexpected request {}", static_cast<int>(kind)));
  }
}

Reply Requests::load(const program::Program& program, std::string_view text, bool if_absent,
                     const Caller& caller) {
  const std::string& space = caller.space;
  const core::Space number = engine_thread_.space(space);
  const program::Version* const present = engine_thread_.runtime().library().find(number, program.name, 0);
  const program::Loaded loaded = if_absent && present != nullptr
                                     ? program::Loaded{present->outline.name, present->number}
                                     : engine_thread_.load(number, program, text);
  if (loaded.is_new)
    log(Level::kInfo, fmt::format("loaded version {} of {} for {}", loaded.version, loaded.name, space));
  shm::VersionBody body{.program = {}, .version = loaded.version, .is_new = loaded.is_new ? 1U : 0U};
  loaded.name.copy(body.program.data(), limits::kNameBytes);
  return {shm::MessageKind::kLoaded, std::string(shm::as_body(body))};
}

// The descriptors outlive a compaction that removes their files.
Reply Requests::backup(const Caller& caller) {
  if (storage_.folder == nullptr)
    throw Refused(shm::Refusal::kInvalid, "this daemon has no state folder, so there is nothing to back up");
  require_operator(caller, "back it up");
  Reply reply{shm::MessageKind::kFiles};
  const auto describe = [&reply](std::string_view name, uint64_t bytes) {
    shm::BackupFile entry{.name = {}, .bytes = bytes};
    name.copy(entry.name.data(), entry.name.size() - 1);
    reply.body += shm::as_body(entry);
  };
  // With the store and the journal both paused, they are as a crash would leave them.
  reply.held_store = store_.hold([&] {
    describe(store::kFileName, std::filesystem::file_size(store::path_in(storage_.folder->path())));
    engine_thread_.while_paused([&](const core::Runtime& runtime) {
      for (const journal::SyncedFile& file : runtime.journal_files()) {
        describe(file.name, file.bytes);
        reply.files.push_back(storage_.folder->open_to_read(file.name));
      }
    });
    if (reply.files.size() >= shm::kDescriptorsMax)
      throw std::runtime_error("the state folder has stray journal files");
  });
  return reply;
}

Reply Requests::open_store(std::string_view body, const Caller& caller) {
  const auto [client_id, writer_id] = shm::body_of<shm::StoreBody>(body);
  const std::string& space = caller.space;
  const core::Space number = engine_thread_.space(space);
  // This journal doesn't know the client, so its unfinished writes belong to another state.
  if (client_id != 0 && !engine_thread_.runtime().has_client(number, client_id)) throw unknown_client();
  if (const uint32_t most = limits::kStoreConnections / users_.parts_of(caller.space);
      store_.connections_of(space) >= most)
    throw Refused(shm::Refusal::kFull,
                  fmt::format("your namespace has its {} connections to the store", most));
  return {.body = std::string(shm::as_body(storage_.info)),
          .writer = store::Writer{space, users_.store_bytes_max(space), client_id, writer_id}};
}

Reply Requests::join_relay(std::string_view body, const Caller& caller) {
  const Relay::Member member{caller.space, users_.parts_of(caller.space),
                             shm::body_of<shm::RelayBody>(body).is_announcer != 0};
  if (const uint32_t most = limits::kRelayConnections / member.parts;
      relay_.connections_of(member.space) >= most)
    throw Refused(shm::Refusal::kFull,
                  fmt::format("your namespace has its {} connections to the relay", most));
  return {.member = member};
}

Reply Requests::drain(bool is_draining, const Caller& caller) {
  require_operator(caller, "drain it");
  engine_thread_.set_draining(is_draining);
  log(Level::kInfo, is_draining ? "draining: new sessions are refused" : "new sessions are let in");
  return {};
}

Reply Requests::recount(const Caller& caller) {
  require_operator(caller, "count every namespace's sessions");
  return with_file(engine_thread_.recount());
}

const program::Version& Requests::named_in(std::string_view body, const Caller& caller) {
  const auto wanted = shm::body_of<shm::VersionBody>(body);
  const std::string name(wanted.program.begin(), std::ranges::find(wanted.program, '\0'));
  const core::Space space = engine_thread_.space(caller.space);
  const program::Library& library = engine_thread_.runtime().library();
  if (const program::Version* const found = library.find(space, name, wanted.version)) return *found;

  std::vector<std::string> others;
  for (const program::Version& version : library.versions()) {
    if (version.space == space && library.is_current(version) && version.outline.name != name)
      others.push_back(version.outline.name);
  }
  const std::string what = wanted.version == 0 ? "program" : fmt::format("version {} of", wanted.version);
  throw Refused(shm::Refusal::kInvalid,
                fmt::format("no {} {} is loaded in the namespace {}{}", what, program::quote(name),
                            caller.space, program::suggest(name, others)));
}

// In a file, since it may not fit the socket's buffer.
Reply Requests::source(std::string_view body, const Caller& caller) {
  const std::string_view text = engine_thread_.runtime().text_of(named_in(body, caller));
  shm::Descriptor file = shm::create_memfd("agentgpu-source", text.size());
  text.copy(static_cast<char*>(shm::map_file(file, text.size(), shm::Access::kReadWrite).get()), text.size());
  return with_file(std::move(file), shm::as_body(static_cast<uint32_t>(text.size())));
}

Reply Requests::unload(std::string_view body, const Caller& caller) {
  const program::Version& version = named_in(body, caller);
  const uint32_t number = version.number;
  const std::string name = version.outline.name;
  if (!engine_thread_.runtime().library().is_current(version))
    throw Refused(shm::Refusal::kInvalid, "only the current version can be unloaded");
  engine_thread_.unload(version);
  log(Level::kInfo, fmt::format("unloaded version {} of {} for {}", number, name, caller.space));
  return {.body = std::string(shm::as_body(number))};
}

Reply Requests::view(const Caller& caller) {
  return with_file(engine_thread_.status_writer().copy_for(engine_thread_.space(caller.space)));
}

}  // namespace agentgpu::daemon
