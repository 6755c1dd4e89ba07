// `agentgpuctl sessions`: each session is printed as it comes, since there may be millions.
#include <fmt/core.h>

#include "ctl/commands.hpp"
#include "ctl/identity.hpp"
#include "ctl/text.hpp"

namespace agentgpu::ctl {
namespace {

Json json_of(const Listed& listed) {
  Json object = identity_json(listed.key, listed.session);
  object.set("run", listed.run).set("program", listed.program).set("version", listed.version);
  return object.set("state", listed.state).set("final", listed.is_final).set("owned", listed.is_owned);
}

int print_json(const std::string& socket, Which which) {
  size_t count = 0;
  try {
    for_each_session(which, socket, [&](const Listed& listed) {
      fmt::print("{}\n{}", count++ == 0 ? R"({"sessions": [)" : ",", json_of(listed).text());
    });
  } catch (const Error& error) {
    if (count == 0) throw;
    fmt::print("\n], \"error\": {}}}\n", Json(error.what()).text());  // Still one object.
    return exit_code_of(error);
  }
  fmt::print("{}], \"count\": {}}}\n", count == 0 ? R"({"sessions": [)" : "\n", count);
  return kDone;
}

// The key is last and quoted: it may be long, and may hold spaces and line feeds.
void print_columns(const auto& run, const auto& program, const auto& version, const auto& state,
                   const auto& owner, const auto& key) {
  fmt::print("{:>16}  {:<16} {:>7}  {:<24} {:<5}  {}\n", run, program, version, state, owner, key);
}

int print_text(const std::string& socket, Which which) {
  size_t count = 0;
  for_each_session(which, socket, [&](const Listed& listed) {
    if (count++ == 0) print_columns("run", "program", "version", "state", "owner", "key");
    print_columns(
        listed.run, printable(listed.program), listed.version,
        fmt::format("{}{}", printable(listed.state), listed.is_final ? " (final)" : ""),
        listed.is_owned ? "yes" : "none",
        listed.key.empty() ? fmt::format("hash {}", hash_text(listed.session)) : Json(listed.key).text());
  });
  if (count == 0) fmt::print("no {}sessions\n", which == Which::kOwnerless ? "ownerless " : "");
  return kDone;
}

}  // namespace

int run_sessions(const Options& options, bool ownerless) {
  return (options.json ? print_json : print_text)(options.socket,
                                                  ownerless ? Which::kOwnerless : Which::kAll);
}

}  // namespace agentgpu::ctl
