#include "ctl/admin/contents.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "store/layout.hpp"
#include "store/old_payloads.hpp"

namespace agentgpu::ctl {

Contents verify_files(const std::string& folder) {
  Contents found;
  found.journal = core::verify(*journal::open_folder(store::journal_folder(folder), journal::Use::kRead));
  found.store = store::verify(folder, found.journal.mark);
  if (store::has_old_payloads(folder)) found.old_payloads = store::verify_old_payloads(folder);
  return found;
}

void refuse_own_store(const std::string& folder, std::string_view copy) {
  if (!std::filesystem::exists(std::filesystem::path(folder) / kOwnStoreFile)) return;
  throw std::runtime_error(
      fmt::format("the runtime in {} keeps its payloads in a store of its own (`store=`), so {} would lack "
                  "them. If that is no longer so, remove the file {} there",
                  folder, copy, kOwnStoreFile));
}

Json contents_json(const std::string& folder, const Contents& contents) {
  const core::Findings& found = contents.journal;
  Json object = Json::object();
  object.set("folder", folder).set("bytes", found.bytes).set("blocks", found.blocks);
  object.set("namespaces", found.namespaces.size()).set("program_versions", found.programs);
  object.set("sessions", found.sessions).set("clients", found.clients);
  object.set("keys", contents.store.keys).set("payloads", contents.store.payloads);
  object.set("runs", contents.store.runs);
  if (contents.old_payloads) object.set("old_payloads", *contents.old_payloads);
  if (const auto& tail = found.torn_tail) {
    object.set("torn_tail",
               Json::object().set("file", tail->path).set("offset", tail->offset).set("bytes", tail->bytes));
  }
  return object;
}

void print_contents(std::string_view heading, const Contents& contents) {
  const core::Findings& found = contents.journal;
  fmt::print("{}\n", printable(heading));
  print_row("journal", fmt::format("{} bytes in {} blocks", grouped(found.bytes), grouped(found.blocks)));
  print_row("namespaces", grouped(found.namespaces.size()));
  print_row("program versions", grouped(found.programs));
  print_row("sessions", grouped(found.sessions));
  print_row("clients", grouped(found.clients));
  print_row("keys", grouped(contents.store.keys));
  print_row("payloads", grouped(contents.store.payloads));
  print_row("runs", grouped(contents.store.runs));
  if (contents.old_payloads) {
    print_row("old payloads", fmt::format("{} in {}, which the next Python runtime takes in",
                                          grouped(*contents.old_payloads), store::kOldFileName));
  }
  if (const auto& tail = found.torn_tail) {
    print_row("torn tail",
              fmt::format("{}, offset {}: {} bytes of a write that did not finish, which are left out",
                          tail->path, tail->offset, grouped(tail->bytes)));
  }
}

}  // namespace agentgpu::ctl
