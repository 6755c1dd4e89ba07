#include "daemon/poller.hpp"

#include <liburing.h>
#include <poll.h>
#include <sys/epoll.h>

#include <array>
#include <unordered_map>

#include "daemon/log.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::daemon {
namespace {

constexpr unsigned kBatch = 256;

// liburing returns errno negated.
void check_uring(int result, const char* what) {
  if (result < 0) throw std::system_error(-result, std::generic_category(), what);
}

class UringPoller final : public Poller {
 public:
  UringPoller() {
    io_uring_params parameters{};
    parameters.flags = IORING_SETUP_CQSIZE;
    parameters.cq_entries = 32 * kBatch;  // A poll and its removal for every connection.
    check_uring(io_uring_queue_init_params(kBatch, &ring_, &parameters), "io_uring is refused");
  }
  UringPoller(const UringPoller&) = delete;
  UringPoller& operator=(const UringPoller&) = delete;
  ~UringPoller() override { io_uring_queue_exit(&ring_); }

  [[nodiscard]] std::string_view name() const override { return "io_uring"; }

  void watch(int fd, Token token) override {
    watched_.emplace(token, fd);
    unarmed_.push_back(token);
  }

  // A poll holds its file open, so it has to be taken back.
  void forget(int /*fd*/, Token token) override {
    watched_.erase(token);
    io_uring_sqe* entry = next_entry();
    io_uring_prep_rw(IORING_OP_POLL_REMOVE, entry, -1, nullptr, 0, 0);
    entry->addr = token;
    entry->user_data = 0;
  }

  // Each poll fires once and is armed again here, in the same system call that waits.
  std::vector<Token> wait(int timeout_ms) override {
    for (const Token token : unarmed_) arm(token);
    unarmed_.clear();

    __kernel_timespec timeout{timeout_ms / 1000, timeout_ms % 1000 * 1'000'000LL};
    io_uring_cqe* done = nullptr;
    const int result =
        io_uring_submit_and_wait_timeout(&ring_, &done, 1, timeout_ms < 0 ? nullptr : &timeout, nullptr);
    if (result != -ETIME && result != -EINTR) check_uring(result, "cannot wait on io_uring");
    while (io_uring_peek_cqe(&ring_, &done) == 0) {
      if (watched_.contains(done->user_data)) unarmed_.push_back(done->user_data);
      io_uring_cqe_seen(&ring_, done);
    }
    return unarmed_;
  }

 private:
  void arm(Token token) {
    const auto found = watched_.find(token);
    if (found == watched_.end()) return;
    io_uring_sqe* entry = next_entry();
    io_uring_prep_poll_add(entry, found->second, POLLIN);
    entry->user_data = token;
  }

  io_uring_sqe* next_entry() {
    if (io_uring_sq_space_left(&ring_) == 0)
      check_uring(io_uring_submit(&ring_), "cannot submit to io_uring");
    return io_uring_get_sqe(&ring_);
  }

  io_uring ring_{};
  std::unordered_map<Token, int> watched_;
  std::vector<Token> unarmed_;
};

class EpollPoller final : public Poller {
 public:
  [[nodiscard]] std::string_view name() const override { return "epoll"; }

  void watch(int fd, Token token) override {
    epoll_event event{.events = EPOLLIN, .data = {.u64 = token}};
    shm::checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event), "cannot watch a socket");
  }

  void forget(int fd, Token /*token*/) override { ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

  std::vector<Token> wait(int timeout_ms) override {
    std::array<epoll_event, kBatch> events;
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout_ms);
    if (count < 0 && errno == EINTR) return {};
    std::vector<Token> ready(shm::checked(count, "cannot wait on epoll"));
    for (size_t i = 0; i < ready.size(); ++i) ready[i] = events[i].data.u64;
    return ready;
  }

 private:
  shm::Descriptor epoll_{shm::checked(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll")};
};

}  // namespace

std::unique_ptr<Poller> make_poller() {
  try {
    return std::make_unique<UringPoller>();
  } catch (const std::system_error& error) {
    log(Level::kInfo, std::string(error.what()) + "; using epoll");
    return std::make_unique<EpollPoller>();
  }
}

}  // namespace agentgpu::daemon
