#include "daemon/socket/endpoint.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <boost/interprocess/sync/file_lock.hpp>
#include <filesystem>
#include <thread>

#include "shm/protocol.hpp"

namespace agentgpu::daemon {
namespace {

namespace fs = std::filesystem;

shm::Descriptor new_socket() {
  const int fd = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  return shm::Descriptor(shm::checked(fd, "cannot create a socket"));
}

bool is_listened_on(const std::string& path) {
  const sockaddr_un address = shm::socket_address(path);
  return ::connect(new_socket().get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
         errno != ECONNREFUSED;
}

}  // namespace

Endpoint::Endpoint(std::string path) : path_(std::move(path)) {
  shm::socket_address(path_);  // Refuses an overlong path before anything is created.
  if (fs::exists(path_) && !fs::is_socket(path_))
    throw std::runtime_error(path_ + " exists and is not a socket");
  const fs::path folder = fs::absolute(path_).parent_path();
  std::error_code error;
  fs::create_directories(folder, error);
  if (error)
    throw std::system_error(error, "cannot create " + folder.string() + " (choose another --socket)");
  lock();
  if (fs::exists(path_)) remove_stale_socket();
}

Endpoint::Endpoint(const service_manager::Socket& inherited)
    : path_(inherited.path), inherited_(inherited.fd) {
  lock();
}

Endpoint::~Endpoint() {
  if (inherited_ < 0) ::unlink(path_.c_str());
  ::unlink(shm::status_path(path_).c_str());
}

void Endpoint::lock() {
  // The file is never removed: two daemons could then each lock a file of that name.
  const std::string file = shm::lock_path(path_);
  ::close(shm::checked(::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
                       "cannot create " + file + " (the daemon writes in its socket's folder)"));
  lock_ = std::make_unique<boost::interprocess::file_lock>(file.c_str());
  if (!lock_->try_lock()) throw std::runtime_error("another agentgpud is running on " + path_);
  fs::remove(shm::status_path(path_));
}

// A copy, so that the original is still there for a process that replaces this one.
shm::Descriptor Endpoint::adopt() const {
  const std::string what = "cannot use the inherited socket " + path_;
  shm::Descriptor socket(shm::checked(::fcntl(inherited_, F_DUPFD_CLOEXEC, 0), what));
  shm::checked(::fcntl(socket.get(), F_SETFL, O_NONBLOCK), what);
  return socket;
}

void Endpoint::remove_stale_socket() const {
  // The kernel drops a dying daemon's lock a moment before it closes the socket.
  for (int tries = 0; is_listened_on(path_); ++tries) {
    if (tries == 100) throw std::runtime_error("another program is listening on " + path_);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  fs::remove(path_);
}

shm::Descriptor Endpoint::listen(uint32_t mode) const {
  if (inherited_ >= 0) return adopt();
  shm::Descriptor socket = new_socket();
  const sockaddr_un address = shm::socket_address(path_);
  const std::string what = "cannot listen on " + path_;
  shm::checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), what);
  shm::checked(::chmod(path_.c_str(), mode), what);  // Nobody can connect before `listen`.
  shm::checked(::listen(socket.get(), SOMAXCONN), what);
  return socket;
}

}  // namespace agentgpu::daemon
