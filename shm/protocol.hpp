// The socket: where it is, and what is said on it.
//
// A connection serves one purpose, set by its first message:
//
//   kAttach (AttachBody) -> kMemory (MemoryBody; descriptors of the segments and the catalog),
//     kMapped -> kAttached (AttachBody; for a new client with an id, the descriptor of its lock file)
//   kLoad (file name, a zero byte, text) -> kLoaded (VersionBody)
//   kLoadIfAbsent: the same as kLoad, but a current version of that name stays
//   kStore (StoreBody) -> kDone (StoreInfo), and from then on the frames of shm/store_protocol.hpp
//   kRelay (RelayBody) -> kDone, and from then on the frames of shm/relay_protocol.hpp
//   kBackup -> kFiles (a BackupFile and a descriptor for the store, and then for each journal file).
//     The store's file stays as it is until either side hangs up
//   kUnload (VersionBody) -> kDone (32 bits: the version that was current)
//   kSource (VersionBody) -> kDone (32 bits of length, and the descriptor of the text)
//   kView -> kDone (the descriptor of a status page with only the sender's namespace)
//   kOverview -> kDone (as for kSource). A machine of a cluster answers it from the database
//   kDrain or kStopDraining -> kDone
//   kRecount -> kDone (the descriptor of a status page in which all shards were counted at one moment)
//
// Any request may get kRefused instead, and then the daemon hangs up. Once attached, both sides
// send only `kBell`: the client to wake the engine, the daemon to wake the client.
#pragma once

#include <sys/un.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shm/descriptor.hpp"
#include "shm/records.hpp"

namespace agentgpu::shm {

// Released clients know these by number, so a new one goes at the end.
enum class MessageKind : uint16_t {
  kAttach = 1,
  kMemory,
  kMapped,
  kAttached,
  kLoad,
  kLoaded,
  kRefused,
  kFiles = 9,
  kUnload,
  kSource,
  kView,
  kDrain,
  kStopDraining,
  kRecount,
  kDone,
  kBackup,
  kLoadIfAbsent,
  kStore,
  kRelay,
  kOverview
};
enum class Refusal : uint16_t { kNone, kInvalid, kVersion, kFull, kSystem, kUnknownClient, kNoLeader };

// Raise it with a change to a request or its reply that the other side would misread, but not for a new kind.
inline constexpr uint32_t kRequestsVersion = 5;

constexpr bool is_about_rings(MessageKind kind) { return kind <= MessageKind::kAttached; }
constexpr uint32_t version_of(MessageKind kind) {
  return is_about_rings(kind) ? kRingsVersion : kRequestsVersion;
}

// The same in every version, as is kRefused, so that any two can tell each other theirs.
struct MessageHeader {
  static constexpr uint32_t kMagic = 0x5550'4741;  // "AGPU"

  uint32_t magic = kMagic;
  uint32_t version = 0;  // `version_of(kind)`, which `send_message` fills in.
  MessageKind kind{};
  Refusal refusal{};  // In kRefused, whose body is the cause as text.
  uint32_t body_bytes = 0;
};
static_assert(sizeof(MessageHeader) == 16);

// A daemon with a state folder gives each client an id and a locked file, which tells the next daemon that
// the client is still alive. The client keeps the file open and does nothing else with it.
//
// A client that attaches with its id gets rings whose indexes go on where the journal ends. The decisions
// that it may not have read are in place; it submits again whatever lies beyond `inputs.head`.
struct AttachBody {
  uint64_t client_id;  // In the request, 0 for a new client. In the reply, 0 if there is no journal.
};

struct MemoryBody {
  uint32_t shards;
  // Of the first segment in its file, within a page. It differs from client to client: the engine reads all
  // their tails in a row, and at one offset these would compete for a few sets of the cache.
  uint32_t offset;
};

struct StoreBody {
  uint64_t client_id;  // Of the client that it writes for, or 0.
  uint64_t writer_id;  // Random, and the same when it connects again.
};

struct StoreInfo {
  static constexpr uint64_t kCluster = UINT64_MAX;

  uint64_t folder_device;  // These two are 0 without a state folder. In a cluster: `kCluster`, and its id.
  uint64_t folder_inode;
  int64_t
      date_offset_ns;  // How far the daemon's date, which may be a database's, is ahead of this machine's.
};

struct RelayBody {
  uint32_t is_announcer;  // Or else a watcher.
};

struct BackupFile {
  std::array<char, 32> name;
  uint64_t bytes;  // That are synced, and never change.
};

struct VersionBody {
  std::array<char, limits::kNameBytes + 1> program;
  uint32_t version;  // In a request, 0 for the current one.
  uint32_t is_new;
};

template <typename Body>
std::string_view as_body(const Body& body) {
  return {reinterpret_cast<const char*>(&body), sizeof body};
}

// What is missing reads as zeros.
template <typename Body>
Body body_of(std::string_view bytes) {
  Body body{};
  bytes.copy(reinterpret_cast<char*>(&body), sizeof body);
  return body;
}

inline constexpr uint32_t kFileNameBytesMax = 4096;
inline constexpr uint32_t kBodyBytesMax = kFileNameBytesMax + 1 + limits::kProgramBytes;
inline constexpr uint32_t kDescriptorsMax = 3;
inline constexpr char kBell = '!';

// `chosen` unless it is empty; else $AGENTGPU_SOCKET; else agentgpu/agentgpu.sock under
// $XDG_RUNTIME_DIR or, for root and where that is not set, under /run.
std::string listening_path(std::string_view chosen);
// The same for a client. But a user whose run-time folder has never had a daemon gets the system's, if there
// is one.
std::string socket_path(std::string_view chosen);

// Throws std::invalid_argument if the path is too long for a socket.
sockaddr_un socket_address(const std::string& path);

std::string version_mismatch(MessageKind request, uint32_t client_version);

// Sends a whole message and up to `kDescriptorsMax` descriptors, or returns false and leaves the cause in
// errno.
bool send_message(int socket, MessageHeader header, std::string_view body = {},
                  std::span<const int> descriptors = {});

// Fills `bytes`, and adds the descriptors that come with them. Returns false if the other side has hung up,
// and then errno is 0, or for the cause in errno.
bool receive_exactly(int socket, std::span<char> bytes, std::vector<Descriptor>& descriptors);

// Sends `kBell` without blocking. A full socket is readable already, so only a hang-up gives false.
bool ring_bell(int socket);

// The daemon holds a POSIX write lock on this file for as long as it lives.
inline std::string lock_path(const std::string& socket) { return socket + ".lock"; }
inline std::string status_path(const std::string& socket) { return socket + ".status"; }

}  // namespace agentgpu::shm
