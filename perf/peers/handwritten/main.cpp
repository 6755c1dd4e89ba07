// Speaks enough of agentgpud's protocol that libagentgpu, and so the same driver, attaches to the
// hand-written server. It serves one client after another, each with a table of its own.
#include <poll.h>
#include <sys/socket.h>

#include "perf/drivers/driver.hpp"
#include "perf/peers/handwritten/server.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::perf::handwritten {
namespace {

using shm::checked;
using shm::MessageKind;

constexpr int64_t kParkAfterNs = 500'000;
constexpr shm::MemoryBody kMemory{.shards = 1, .offset = 0};

// Drops the body. Gives no kind if the client has hung up.
MessageKind receive(int socket) {
  shm::MessageHeader header;
  if (::recv(socket, &header, sizeof header, MSG_WAITALL) != sizeof header) return {};
  std::string body(std::min(header.body_bytes, shm::kBodyBytesMax), '\0');
  if (!body.empty()) checked(::recv(socket, body.data(), body.size(), MSG_WAITALL), "recv");
  return header.kind;
}

class Attachment {
 public:
  Attachment(int socket, shm::Segment& segment, uint32_t sessions_max)
      : socket_(socket), segment_(segment), server_(segment, sessions_max) {}

  // Until the client hangs up.
  void serve() {
    do {
      poll_until_quiet();
    } while (park());
  }

 private:
  bool run_round() {
    return server_.run_round([this] { return now_ns_ = shm::monotonic_ns(); });
  }

  void poll_until_quiet() {
    for (int64_t busy_ns = shm::monotonic_ns(); now_ns_ < busy_ns + kParkAfterNs;) {
      if (run_round()) busy_ns = now_ns_;
      wake_client();
    }
  }

  void wake_client() {
    // The fence in `park` makes up for what this load misses.
    const uint32_t sleeps = shm::load(segment_.sleeps, std::memory_order_relaxed);
    if (sleeps == woken_) return;
    const auto& ring = segment_.decisions;
    if (ring.tail == shm::load(ring.head, std::memory_order_relaxed)) return;
    woken_ = sleeps;
    shm::ring_bell(socket_);
  }

  // Returns false if the client has hung up.
  bool park() {
    shm::store(segment_.parked, (parkings_ += 2) | shm::kWantsRoom, std::memory_order_relaxed);
    shm::full_fence();  // Pairs with those in `Channel::must_ring` and `Channel::announce_sleep`.
    const bool stays = run_round() || sleep();
    shm::store(segment_.parked, 0, std::memory_order_relaxed);
    return stays;
  }

  bool sleep() {
    wake_client();
    const int64_t timer_ms = (server_.next_timer_ns() - now_ns_) / kNsPerMs + 1;
    pollfd watched{.fd = socket_, .events = POLLIN, .revents = 0};
    if (::poll(&watched, 1, static_cast<int>(std::clamp<int64_t>(timer_ms, 1, INT32_MAX))) <= 0) return true;
    std::array<char, 256> bells{};
    return ::recv(socket_, bells.data(), bells.size(), 0) > 0;
  }

  int socket_;
  shm::Segment& segment_;
  Server server_;
  int64_t now_ns_ = 0;
  uint32_t woken_ = 0;
  uint32_t parkings_ = 0;
};

void attach(int socket, uint32_t sessions_max) {
  const shm::Descriptor rings = shm::create_memfd("rings", sizeof(shm::Segment));
  const shm::Descriptor names = shm::create_memfd("catalog", sizeof(shm::Catalog));
  const shm::Mapped<shm::Segment> segment(rings, shm::Access::kReadWrite);
  segment->start();
  fill_catalog(*shm::Mapped<shm::Catalog>(names, shm::Access::kReadWrite));
  shm::send_message(socket, {.kind = MessageKind::kMemory}, shm::as_body(kMemory),
                    std::array{rings.get(), names.get()});
  if (receive(socket) != MessageKind::kMapped) return;
  shm::send_message(socket, {.kind = MessageKind::kAttached}, shm::as_body(shm::AttachBody{}));
  Attachment(socket, *segment, sessions_max).serve();
}

void run(Arguments arguments) {
  const uint32_t sessions_max = parse_sessions(arguments[0]);
  const sockaddr_un address = shm::socket_address(arguments[1]);
  const shm::Descriptor listener(checked(::socket(AF_UNIX, SOCK_STREAM, 0), "socket"));
  checked(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), arguments[1]);
  checked(::listen(listener.get(), SOMAXCONN), "listen");
  for (;;) {
    const shm::Descriptor client(checked(::accept(listener.get(), nullptr, nullptr), "accept"));
    const MessageKind request = receive(client.get());
    if (request == MessageKind::kAttach) attach(client.get(), sessions_max);
    if (request == MessageKind::kLoad) shm::send_message(client.get(), {.kind = MessageKind::kLoaded});
  }
}

}  // namespace
}  // namespace agentgpu::perf::handwritten

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"SESSIONS", "SOCKET"},
                                    agentgpu::perf::handwritten::run);
}
