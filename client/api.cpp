// The C ABI: a channel joined to a connection. No exception leaves this file.
#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <optional>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "client/connection.hpp"
#include "client/key.hpp"
#include "shm/atomics.hpp"
#include "shm/mapping.hpp"

namespace shm = agentgpu::shm;
using agentgpu::client::Channel;
using agentgpu::client::Connection;

namespace {

// Raised in the child of each fork. A child shares its parent's rings, and would take its decisions.
uint32_t forks = 0;

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the name is the C API's.
struct agentgpu_client {
  Connection connection;
  shm::Mapped<shm::Segment> segment;
  shm::Mapped<const shm::Catalog> catalog;
  Channel channel{*segment, *catalog};
  bool hung_up = false;
  uint32_t forks_at_connect = forks;
};

namespace {

// A running engine answers well within this, and sleeping and waking costs about as much.
constexpr int64_t kSpinNs = 20'000;

// Not a std::string: a full ring is reported on the hot path, which must not allocate.
thread_local std::array<char, 8192> last_error;

int fail(int code, std::string_view cause) {
  last_error[cause.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return code;
}

template <typename Action>
int guarded(Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const agentgpu::Error& error) {
    return fail(error.code(), error.what());
  } catch (const std::invalid_argument& error) {
    return fail(AGENTGPU_ERROR_INVALID, error.what());
  } catch (const std::exception& error) {
    return fail(AGENTGPU_ERROR_SYSTEM, error.what());
  }
}

bool is_inherited(const agentgpu_client& client) { return client.forks_at_connect != forks; }

int refuse_inherited() {
  return fail(AGENTGPU_ERROR_INVALID, "this client was connected before a fork; connect again in the child");
}

// Why the client is no longer served, or null while it is.
const char* why_closed(const agentgpu_client& client) {
  switch (client.channel.closure()) {
    case shm::Closure::kNone: return client.hung_up ? "the daemon has gone" : nullptr;
    case shm::Closure::kBadInputTail:
      return "the daemon dropped this client: its input ring's tail is corrupt";
    case shm::Closure::kBadDecisionHead:
      return "the daemon dropped this client: its decision ring's head is corrupt";
    case shm::Closure::kBadDoorbell: return "the daemon dropped this client: it wrote rubbish on its socket";
    case shm::Closure::kDaemonStopped: return "the daemon has stopped";
  }
  return "this client's shared memory is corrupt";
}

void ring(agentgpu_client& client) {
  if (!shm::ring_bell(client.connection.fd())) client.hung_up = true;
}

int sleep_on(const agentgpu_client& client, std::optional<int64_t> limit_ns) {
  pollfd watched{client.connection.fd(), POLLIN, 0};
  const timespec limit{limit_ns.value_or(0) / 1'000'000'000, limit_ns.value_or(0) % 1'000'000'000};
  if (::ppoll(&watched, 1, limit_ns ? &limit : nullptr, nullptr) >= 0 || errno == EINTR) return 0;
  return guarded([] { shm::checked(-1, "cannot wait for the daemon"); });
}

template <size_t N>
const char* text_at(const std::array<const char*, N>& texts, int index) {
  return static_cast<size_t>(index) < N ? texts[index] : "";
}

}  // namespace

const char* agentgpu_last_error() { return last_error.data(); }

const char* agentgpu_status_text(int status) {
  return text_at(std::array{"applied", "timer", "duplicate", "stale", "ignored", "refused"}, status);
}

const char* agentgpu_reason_text(int reason) {
  return text_at(std::array{"", "malformed record in the input ring", "no such session", "unknown program",
                            "unknown event", "unknown field", "unknown var", "index outside the call's count",
                            "the session table is full", "more than 64 automatic moves in one step",
                            "more than 256 copies of a call", "more than 4294967294 calls"},
                 reason);
}

int agentgpu_connect(const char* socket, agentgpu_client** client) {
  if (client == nullptr) return fail(AGENTGPU_ERROR_INVALID, "agentgpu_connect needs a place for the client");
  *client = nullptr;
  static const int fork_error = ::pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return guarded([&] {
    if (fork_error != 0)
      throw std::system_error(fork_error, std::generic_category(), "cannot watch for forks");
    Connection connection(socket != nullptr ? socket : "");
    const auto memory = connection.ask(shm::MessageKind::kAttach, shm::MessageKind::kMemory).descriptors;
    if (memory.size() != 2) throw std::runtime_error("cannot receive the rings: too many open files");
    shm::Mapped<shm::Segment> segment(memory[0], shm::Access::kReadWrite);
    shm::Mapped<const shm::Catalog> catalog(memory[1], shm::Access::kReadOnly);
    connection.ask(shm::MessageKind::kMapped, shm::MessageKind::kAttached);
    *client = new agentgpu_client{std::move(connection), std::move(segment), std::move(catalog)};
  });
}

int agentgpu_load(const char* socket, const char* file, const char* text, size_t text_bytes,
                  agentgpu_loaded* loaded) {
  return guarded([&] {
    if (text == nullptr && text_bytes > 0) throw std::invalid_argument("agentgpu_load needs a text");
    std::string body = std::string(file != nullptr ? file : "program").substr(0, shm::kFileNameBytesMax);
    if (text_bytes > agentgpu::limits::kProgramBytes) {
      throw std::invalid_argument(body + ": a program has at most " +
                                  std::to_string(agentgpu::limits::kProgramBytes) + " bytes");
    }
    body += '\0';
    body += std::string_view(text, text_bytes);
    Connection connection(socket != nullptr ? socket : "");
    const std::string reply = connection.ask(shm::MessageKind::kLoad, shm::MessageKind::kLoaded, body).body;
    static_assert(sizeof(agentgpu_loaded) == sizeof(shm::LoadedBody));
    if (loaded != nullptr) reply.copy(reinterpret_cast<char*>(loaded), sizeof *loaded);
  });
}

void agentgpu_disconnect(agentgpu_client* client) { delete client; }

int agentgpu_session_of(const char* key, size_t key_bytes, agentgpu_session* session) {
  if (session == nullptr)
    return fail(AGENTGPU_ERROR_INVALID, "agentgpu_session_of needs a place for the result");
  const std::string_view text(key, key != nullptr ? key_bytes : 0);
  if (const char* problem = agentgpu::client::problem_with_key(text))
    return fail(AGENTGPU_ERROR_INVALID, problem);
  *session = agentgpu::client::hash_key(text);
  return 0;
}

agentgpu_name agentgpu_find_name(agentgpu_client* client, const char* text) {
  agentgpu_name name = 0;
  if (text != nullptr) guarded([&] { name = client->channel.find_name(text); });
  return name;
}

const char* agentgpu_name_text(const agentgpu_client* client, agentgpu_name name) {
  return client->channel.name_text(name);
}

int agentgpu_submit(agentgpu_client* client, const agentgpu_input* inputs, size_t count) {
  if (is_inherited(*client)) return refuse_inherited();
  if (const char* cause = why_closed(*client)) return fail(AGENTGPU_ERROR_CLOSED, cause);
  if (count == 0) return 0;
  const size_t taken = client->channel.submit({inputs, count});
  if (taken == 0) {
    if (const char* problem = agentgpu::client::problem_with(*inputs))
      return fail(AGENTGPU_ERROR_INVALID, problem);
    return fail(AGENTGPU_ERROR_FULL, "the input ring is full; read decisions and submit again");
  }
  if (client->channel.must_ring_for_inputs()) ring(*client);
  return static_cast<int>(taken);
}

int agentgpu_poll(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity) {
  if (is_inherited(*client)) return refuse_inherited();
  // Asked first, so that the error comes only after every decision that was made before it.
  const char* const cause = why_closed(*client);
  const size_t count = client->channel.poll({decisions, capacity});
  if (count == 0) return cause != nullptr ? fail(AGENTGPU_ERROR_CLOSED, cause) : 0;
  if (client->channel.must_ring_for_room()) ring(*client);
  return static_cast<int>(count);
}

int agentgpu_wait(agentgpu_client* client, agentgpu_decision* decisions, size_t capacity, int timeout_ms) {
  if (capacity == 0) return fail(AGENTGPU_ERROR_INVALID, "agentgpu_wait needs room for a decision");
  if (const int count = agentgpu_poll(client, decisions, capacity)) return count;
  const int64_t start_ns = shm::monotonic_ns();
  for (;;) {
    const int64_t waited_ns = shm::monotonic_ns() - start_ns;
    const int64_t left_ns = int64_t{timeout_ms} * 1'000'000 - waited_ns;
    const bool endless = timeout_ms < 0;
    if (!endless && left_ns <= 0) return 0;
    if (waited_ns < kSpinNs) {
      shm::relax();
    } else if (agentgpu_arm(client) == 0) {
      if (const int error = sleep_on(*client, endless ? std::nullopt : std::optional(left_ns))) return error;
    }
    if (const int count = agentgpu_poll(client, decisions, capacity)) return count;
  }
}

int agentgpu_fd(agentgpu_client* client) { return client->connection.fd(); }

int agentgpu_arm(agentgpu_client* client) {
  if (is_inherited(*client)) return refuse_inherited();
  if (!client->connection.drain()) client->hung_up = true;
  return client->channel.announce_sleep() && !client->hung_up ? 0 : 1;
}
