#include "cluster/database/connection.hpp"

#include <endian.h>
#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <array>

#include "cluster/database/libpq.hpp"
#include "shm/assert.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::cluster {
namespace {

constexpr int kOldestServer = 14'00'00;
constexpr int64_t kLookNs = 50'000'000;
constexpr int kBinary = 1;
enum Type : unsigned { kBytea = 17, kBigint = 20, kText = 25 };

std::string one_line(std::string_view text) {
  std::string line;
  for (const char c : text) {
    const bool is_space = c == ' ' || c == '\n' || c == '\t';
    if (!is_space || !line.ends_with(' ')) line += is_space ? ' ' : c;
  }
  return line.substr(0, line.find_last_not_of(' ') + 1);
}

std::string_view field_of(const PGresult* result, int field) {
  const char* const text = pq().PQresultErrorField(result, field);
  return text != nullptr ? text : "";
}

// If the wait for a standby is cancelled, the statement succeeds. Only this warning says that the standby may
// lack it.
void note_warning(void* warning, const PGresult* notice) {
  if (field_of(notice, PG_DIAG_SOURCE_FUNCTION) == "SyncRepWaitForLSN")
    *static_cast<std::string*>(warning) = field_of(notice, PG_DIAG_MESSAGE_PRIMARY);
}

}  // namespace

int Result::rows() const { return pq().PQntuples(result_.get()); }
bool Result::is_null(int row, int column) const { return pq().PQgetisnull(result_.get(), row, column) != 0; }

int64_t Result::integer(int row, int column) const {
  uint64_t value = 0;
  for (const unsigned char byte : bytes(row, column)) value = value << 8 | byte;
  return static_cast<int64_t>(value);
}

std::string_view Result::bytes(int row, int column) const {
  AGENTGPU_ASSERT(row < rows());
  return {pq().PQgetvalue(result_.get(), row, column),
          static_cast<size_t>(pq().PQgetlength(result_.get(), row, column))};
}

void Result::Clear::operator()(pg_result* result) const { pq().PQclear(result); }
void Connection::Close::operator()(pg_conn* connection) const { pq().PQfinish(connection); }

Connection::Connection(const Url& url, Patience patience) : url_(url), patience_(std::move(patience)) {
  // The URL overrides those before it. Keepalives hold an idle connection open through NAT.
  const std::array<const char*, 7> names{"connect_timeout",
                                         "target_session_attrs",
                                         "fallback_application_name",
                                         "keepalives_idle",
                                         "tcp_user_timeout",
                                         "dbname",
                                         nullptr};
  const std::array<const char*, 7> values{
      "3", "read-write", "agentgpu", "15", "10000", url.for_libpq().c_str(), nullptr};
  connection_.reset(pq().PQconnectdbParams(names.data(), values.data(), 1));
  pg_conn* const connection = connection_.get();
  if (pq().PQtransactionStatus(connection) != PQTRANS_IDLE || pq().PQsetnonblocking(connection, 1) != 0)
    fail(pq().PQerrorMessage(connection));
  if (const int version = pq().PQserverVersion(connection); version < kOldestServer)
    fail(fmt::format("it is PostgreSQL {}, and a cluster needs {} or later", version / 10000,
                     kOldestServer / 10000));
  // Or the server would keep the connections of a machine that lost its power for two hours.
  run("SELECT set_config('tcp_keepalives_idle', '15', false), set_config('tcp_keepalives_interval', '5', "
      "false),"
      " set_config('tcp_keepalives_count', '3', false), set_config('tcp_user_timeout', '30000', false)");
}

int Connection::socket() const { return pq().PQsocket(connection_.get()); }

Connection::Parameter Connection::parameter(std::string_view text) { return {kText, text, 0}; }
Connection::Parameter Connection::parameter(Blob blob) { return {kBytea, blob.bytes, 0}; }
Connection::Parameter Connection::integer(uint64_t value) { return {kBigint, {}, htobe64(value)}; }

void Connection::send(std::string_view sql, const std::vector<Parameter>& parameters) {
  if (!failure_.empty()) throw DatabaseError(failure_);
  std::string statement;
  for (const char c : sql) statement += c == '@' ? '"' + url_.schema() + '"' : std::string(1, c);
  std::vector<Oid> types;
  std::vector<const char*> starts;
  std::vector<int> sizes;
  for (const Parameter& one : parameters) {
    const bool is_integer = one.type == kBigint;
    types.push_back(one.type);
    // To libpq, a null pointer is NULL.
    starts.push_back(is_integer          ? reinterpret_cast<const char*>(&one.big_endian)
                     : one.bytes.empty() ? ""
                                         : one.bytes.data());
    sizes.push_back(static_cast<int>(is_integer ? sizeof one.big_endian : one.bytes.size()));
  }
  const std::vector<int> formats(parameters.size(), kBinary);
  if (pq().PQsendQueryParams(connection_.get(), statement.c_str(), static_cast<int>(parameters.size()),
                             types.data(), starts.data(), sizes.data(), formats.data(), kBinary) == 0)
    fail(pq().PQerrorMessage(connection_.get()));
  pq().PQsetNoticeReceiver(connection_.get(), note_warning, &warning_);  // Here, since this object may move.
  heard_ns_ = shm::monotonic_ns();
  is_sending_ = pq().PQflush(connection_.get()) != 0;
}

bool Connection::finish(int64_t wait_ns) {
  if (!failure_.empty()) throw DatabaseError(failure_);
  const int64_t until_ns = wait_ns < 0 ? INT64_MAX : shm::monotonic_ns() + wait_ns;
  while (!read_results()) {
    if (!await_socket(until_ns)) return false;
    const int unsent = pq().PQflush(connection_.get());
    if (unsent < 0 || pq().PQconsumeInput(connection_.get()) == 0) {
      read_results();  // The server may have said why.
      fail(pq().PQerrorMessage(connection_.get()));
    }
    is_sending_ = unsent > 0;
  }
  return true;
}

// A statement's result comes before its commit. Only an idle connection shows that the commit is done.
bool Connection::read_results() {
  pg_conn* const connection = connection_.get();
  while (pq().PQisBusy(connection) == 0) {
    PGresult* const next = pq().PQgetResult(connection);
    if (next == nullptr) {
      if (pq().PQtransactionStatus(connection) != PQTRANS_IDLE) fail(pq().PQerrorMessage(connection));
      if (!warning_.empty()) fail(warning_);
      return true;
    }
    result_ = Result(next);
    if (const ExecStatusType status = pq().PQresultStatus(next);
        status != PGRES_COMMAND_OK && status != PGRES_TUPLES_OK) {
      const std::string_view cause = field_of(next, PG_DIAG_MESSAGE_PRIMARY);
      fail(cause.empty() ? pq().PQerrorMessage(connection) : cause);
    }
  }
  return false;
}

bool Connection::await_socket(int64_t until_ns) {
  for (int64_t now_ns = shm::monotonic_ns();;) {
    pollfd watched{socket(), static_cast<short>(is_sending_ ? POLLIN | POLLOUT : POLLIN), 0};
    const timespec limit{0, std::clamp<int64_t>(until_ns - now_ns, 0, kLookNs)};
    const bool is_ready = ::ppoll(&watched, 1, &limit, nullptr) > 0;
    now_ns = shm::monotonic_ns();
    if (is_ready) {
      heard_ns_ = now_ns;
      return true;
    }
    if (now_ns - heard_ns_ > patience_.silence_ns)
      fail(fmt::format("no answer within {} ms", patience_.silence_ns / 1'000'000));
    if (!patience_.is_wanted()) fail("no answer while this machine's lease lasted");
    if (now_ns >= until_ns) return false;
  }
}

void Connection::fail(std::string_view cause) {
  failure_ = fmt::format("{}: {}", url_.shown(), one_line(cause));
  connection_.reset();
  throw DatabaseError(failure_);
}

}  // namespace agentgpu::cluster
