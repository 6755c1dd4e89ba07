#include "tests/daemon/support/postgres.hpp"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>

#include "tests/daemon/support/fixture.hpp"

namespace agentgpu::test {
namespace {

std::filesystem::path postgres_programs() {
  std::filesystem::path newest;
  std::error_code absent;
  for (const auto& version : std::filesystem::directory_iterator("/usr/lib/postgresql", absent)) {
    if (exists(version.path() / "bin/initdb")) newest = std::max(newest, version.path() / "bin");
  }
  if (newest.empty()) skip("there is no PostgreSQL in /usr/lib/postgresql");
  return newest;
}

class Postgres {
 public:
  Postgres() {
    const std::string data = dir_.folder() + "/data";
    const int code = wait_for(start({"initdb", "-D", data, "-U", "test", "-A", "trust", "--locale=C", "-N"}));
    REQUIRE_MESSAGE(code == 0, contents_of(dir_.log()));
    pid_ = start({"postgres", "-D", data, "-k", dir_.folder(), "--listen_addresses=", "--port=5432", "-F"});
    const auto is_ready = [&] { return mentions(contents_of(data + "/postmaster.pid"), "\nready"); };
    const bool is_up = eventually([&] { return has_ended(pid_) || is_ready(); }) && !has_ended(pid_);
    REQUIRE_MESSAGE(is_up, contents_of(dir_.log()));
  }
  Postgres(const Postgres&) = delete;
  Postgres& operator=(const Postgres&) = delete;
  ~Postgres() {
    ::kill(pid_, SIGQUIT);
    ::waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] const std::string& folder() const { return dir_.folder(); }

 private:
  [[nodiscard]] pid_t start(std::vector<std::string> words) const {
    words[0] = programs_ / words[0];
    return spawn([&] {
      const int log = ::open(dir_.log().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
      for (const int output : {STDOUT_FILENO, STDERR_FILENO}) ::dup2(shm::checked(log, "open"), output);
      shm::checked(::chdir(folder().c_str()), "chdir");
      if (::geteuid() == 0) {  // PostgreSQL refuses root.
        const passwd& nobody = *::getpwnam("nobody");
        shm::checked(::chown(".", nobody.pw_uid, nobody.pw_gid), "chown");
        shm::checked(::setgid(nobody.pw_gid), "setgid");
        shm::checked(::setuid(nobody.pw_uid), "setuid");
      }
      ::prctl(PR_SET_PDEATHSIG, SIGQUIT);  // A change of user clears it.
      std::vector<char*> arguments(words.size() + 1);
      std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
      return ::execv(arguments[0], arguments.data());
    });
  }

  std::filesystem::path programs_ = postgres_programs();
  DaemonDir dir_;
  pid_t pid_ = 0;
};

}  // namespace

std::string new_cluster_url() {
  static const Postgres kServer;
  static int schemas = 0;
  return fmt::format("postgresql:///postgres?host={}&port=5432&user=test&schema=s{}", kServer.folder(),
                     ++schemas);
}

}  // namespace agentgpu::test
