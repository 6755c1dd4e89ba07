#include "ctl/cluster/old_payloads.hpp"

#include <sys/stat.h>

#include <algorithm>

#include "store/old_payloads.hpp"
#include "store/run_table.hpp"

namespace agentgpu::ctl {
namespace {

// For each run that is no sub-agent. A record that is damaged is found to be so when it is asked for.
constexpr const char* kOldRuns = R"sql(
  WITH records AS NOT MATERIALIZED (
    SELECT key, name, iif(json_valid(CAST(data AS TEXT)), CAST(data AS TEXT), '{}') AS json FROM payloads)
  SELECT start.key, json_extract(start.json, '$.agent'), json_extract(last.json, '$.ending'),
    json_extract(last.json, '$.reason'), json_extract(last.json, '$.steps'),
    json_extract(last.json, '$.tool_calls')
  FROM records AS start LEFT JOIN records AS last ON last.key = start.key AND last.name = 'end'
  WHERE start.name = 'start' AND start.key NOT GLOB 'agentgpu/agent/*' ORDER BY start.key
)sql";

// A result has the use of its sub-agent. A reply beyond the last step never took effect.
constexpr const char* kOldUsage = R"sql(
  SELECT sum(json_extract(json, '$.use[0]')), sum(json_extract(json, '$.use[1]')),
    total(json_extract(json, '$.use[2]'))
  FROM (SELECT CAST(data AS TEXT) AS json FROM payloads WHERE key = ?
    AND (name GLOB 'reply *' OR name GLOB 'result *') AND CAST(substr(name, 7) AS INT) <= ?
    AND json_valid(CAST(data AS TEXT)))
)sql";

void add_in_pieces(store::Store& store, store::Id space, store::Id key, std::string_view name,
                   std::string_view data) {
  if (data.size() <= shm::kPieceBytes) return store.put(space, key, {name, data});
  const store::Id pieces = store.new_id();
  for (size_t done = 0; done < data.size(); done += shm::kPieceBytes)
    store.put(space, pieces, {std::to_string(done), data.substr(done, shm::kPieceBytes)});
  store.put(space, key, {name, "", pieces});
}

// A row's texts have no zero byte, and no character is cut in two.
std::string_view fitting(std::string_view bytes, size_t bytes_max) {
  const std::string_view text = bytes.substr(0, bytes.find('\0'));
  size_t size = std::min(text.size(), bytes_max);
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

void add_old_runs(store::Database& old, store::Store& store, store::Id space, int64_t date_ms) {
  store::RunTable runs(store);
  for (store::Rows run = old.query(kOldRuns); run.next();) {
    const std::string key(run.bytes(0));
    const std::string agent(fitting(run.bytes(1), limits::kKeyBytes));
    if (agent.empty()) continue;
    runs.begin({.space = space, .key = key, .agent = agent, .began_ms = date_ms, .turn = 0});
    const std::string_view ending = fitting(run.bytes(2), limits::kKeyBytes);
    if (ending.empty()) continue;
    store::Rows used = old.query(kOldUsage, std::string_view(key), run.integer(4));
    used.next();
    const shm::RunUsage usage{run.integer(4), run.integer(5), used.integer(0), used.integer(1), used.real(2)};
    runs.end(space, key, ending, {0, 0, usage}, fitting(run.bytes(3), limits::kReasonBytes), date_ms);
  }
}

}  // namespace

void take_in_old_payloads(const std::string& folder, store::Store& store, store::Id space) {
  const std::string path = store::old_path_in(folder);
  store::Database old(path, store::Database::Use::kRead);
  for (store::Rows row = old.query("SELECT key, name, data FROM payloads ORDER BY key, name"); row.next();) {
    const store::Id known = store.find_key(space, row.bytes(0));
    add_in_pieces(store, space, known != 0 ? known : store.make_key(space, row.bytes(0)), row.bytes(1),
                  row.bytes(2));
  }
  // That format has no dates.
  struct stat file {};
  shm::checked(::stat(path.c_str(), &file), "cannot find " + path);
  add_old_runs(old, store, space,
               std::max<int64_t>(file.st_mtim.tv_sec * 1000 + file.st_mtim.tv_nsec / 1'000'000, 1));
}

}  // namespace agentgpu::ctl
