#include "cluster/peers/address.hpp"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <array>
#include <charconv>
#include <memory>

#include "cluster/peers/protocol.hpp"

namespace agentgpu::cluster {
namespace {

constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Resolved resolve(const Address& address) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error =
          ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &wanted, &found))
    throw Broken(fmt::format("cannot find {}: {}", address.host, ::gai_strerror(error)));
  return {found, ::freeaddrinfo};
}

// Empty unless it is of the internet's kinds.
Address numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host;
  std::array<char, NI_MAXSERV> port;
  if (address->sa_family == AF_UNIX || ::getnameinfo(address, size, host.data(), host.size(), port.data(),
                                                     port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return {};
  return {host.data(), static_cast<uint16_t>(std::stoi(port.data()))};
}

Address end_of(int socket, int (*name_of)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  return name_of(socket, address, &size) == 0 ? numeric(address, size) : Address{};
}

void set_option(int socket, int level, int option) {
  const int on = 1;
  ::setsockopt(socket, level, option, &on, sizeof on);
}

// Returns an error number, or 0.
int finish_connecting(int socket, int stop_fd, int64_t wait_ns) {
  std::array<pollfd, 2> watched{{{socket, POLLOUT, 0}, {stop_fd, POLLIN, 0}}};
  ::poll(watched.data(), watched.size(), static_cast<int>(wait_ns / 1'000'000));
  int error = ETIMEDOUT;
  socklen_t size = sizeof error;
  if (watched[0].revents != 0) ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

Address Address::parse(std::string_view text) {
  const size_t colon = text.ends_with(']') ? std::string_view::npos : text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view port = colon == std::string_view::npos ? "0" : text.substr(colon + 1);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);
  Address address{std::string(host)};
  const auto [end, error] = std::from_chars(port.begin(), port.end(), address.port);
  const auto is_allowed = [=](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || (c == ':' && has_brackets);
  };
  if (error != std::errc() || end != port.end() || host.size() > 240 ||
      !std::ranges::all_of(host, is_allowed))
    throw std::invalid_argument("it takes HOST:PORT, HOST or :PORT, with an IPv6 host in brackets");
  if (host == "0.0.0.0" || host == "::")
    throw std::invalid_argument("it takes the address at which the other machines reach this one");
  return address;
}

std::string Address::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

std::string likely_host(int database_socket) {
  std::string host = end_of(database_socket, ::getsockname).host;
  if (!host.empty() && !host.starts_with("127.") && host != "::1") return host;
  ifaddrs* first = nullptr;
  // A service may be barred from listing them.
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(::getifaddrs(&first) == 0 ? first : nullptr,
                                                           ::freeifaddrs);
  for (const ifaddrs* one = owner.get(); one != nullptr; one = one->ifa_next) {
    const bool leads_elsewhere = (one->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
    if (leads_elsewhere && one->ifa_addr != nullptr && one->ifa_addr->sa_family == AF_INET)
      return numeric(one->ifa_addr, sizeof(sockaddr_in)).host;
  }
  return "127.0.0.1";
}

shm::Descriptor listen_at(Address& address) {
  const std::string what = "cannot listen for other machines at " + address.text();
  const Resolved own = resolve(address);
  shm::Descriptor socket(shm::checked(::socket(own->ai_family, kSocketType, 0), what));
  set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR);
  int result = ::bind(socket.get(), own->ai_addr, own->ai_addrlen);
  if (result < 0 && errno == EADDRNOTAVAIL) {
    const Resolved any = resolve({own->ai_family == AF_INET ? "0.0.0.0" : "::", address.port});
    result = ::bind(socket.get(), any->ai_addr, any->ai_addrlen);
  }
  shm::checked(result, what);
  shm::checked(::listen(socket.get(), SOMAXCONN), what);
  address.port = end_of(socket.get(), ::getsockname).port;
  return socket;
}

shm::Descriptor accept_peer(int listener) {
  shm::Descriptor socket(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket.get() >= 0) set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY);
  return socket;
}

shm::Descriptor connect_to(const Address& address, int stop_fd, int64_t wait_ns) {
  const Resolved found = resolve(address);
  int error = 0;
  for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
    shm::Descriptor socket(::socket(one->ai_family, kSocketType, 0));
    error = socket.get() >= 0 && ::connect(socket.get(), one->ai_addr, one->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) error = finish_connecting(socket.get(), stop_fd, wait_ns);
    if (error != 0) continue;
    set_option(socket.get(), IPPROTO_TCP, TCP_NODELAY);
    return socket;
  }
  throw Broken(std::generic_category().message(error));
}

std::string other_end_of(int socket) {
  const Address address = end_of(socket, ::getpeername);
  return address.host.empty() ? "this machine" : address.text();
}

}  // namespace agentgpu::cluster
