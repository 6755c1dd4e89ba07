#include "client/query.hpp"

#include <algorithm>
#include <utility>

#include "client/attachment.hpp"
#include "client/error.hpp"

namespace agentgpu::client {
namespace {

// A cursor means nothing to the next daemon.
Error incomplete(const Error& cause) {
  return {cause.code(), std::string("the listing is incomplete: ") + cause.what() + "; list again"};
}

// Returns whether the callback has let it come to the end.
bool report_each(QueryResults& results, agentgpu_list_callback callback, void* context) {
  while (const Decision* const seen = results.next()) {
    const agentgpu_listed listed{.session = seen->session,
                                 .run = seen->run,
                                 .key = seen->key,
                                 .program = results.text(seen->program),
                                 .state = results.text(seen->state),
                                 .key_bytes = seen->key_bytes,
                                 .version = seen->version,
                                 .is_final = (seen->flags & AGENTGPU_FINAL) != 0,
                                 .is_owned = (seen->flags & AGENTGPU_OWNED) != 0};
    if (callback(&listed, context) != 0) return false;
  }
  return true;
}

void skip_to_end(QueryResults& results) {
  while (results.next() != nullptr) {
  }
}

}  // namespace

QueryResults::QueryResults(const std::string& socket)
    : client_(std::make_unique<Attachment>(shm::socket_path(socket), std::nullopt)) {}

QueryResults::~QueryResults() = default;

Name QueryResults::find_name(std::string_view text) { return client_->find_name(text); }
const char* QueryResults::text(Name name) const { return client_->name_text(name); }
const Match& QueryResults::match() const { return client_->match(); }

void QueryResults::start(Query query) {
  query.is_transient = true;
  found_ = 0;
  client_->submit_query(query_ = query);
  if (query.is_watch) next();
  is_watching_ = query.is_watch;
}

const Decision* QueryResults::next(std::chrono::milliseconds timeout) {
  do {
    if (!read(timeout)) {
      if (is_watching_) return nullptr;
      throw Error(AGENTGPU_ERROR_NO_DAEMON, "the daemon gave no answer in time");
    }
    if ((decision_.flags & AGENTGPU_NOTICE) != 0) return &decision_;
  } while (go_on());
  return nullptr;
}

// After the query's own decision. A listing that has come to the end of a shard goes on in the next.
bool QueryResults::go_on() {
  if (decision_.status == AGENTGPU_REFUSED) {
    throw Error(AGENTGPU_ERROR_FULL,
                std::string("the daemon refused: ") + agentgpu_reason_text(decision_.reason));
  }
  found_ += decision_.call;
  if (shm::shard_of_cursor(cursor()) <= shm::shard_of_cursor(query_.cursor)) return false;
  query_.cursor = cursor();
  query_.limit -= std::min(query_.limit, decision_.call);
  try {
    client_->submit_query(query_);
  } catch (const Error& error) {
    throw incomplete(error);
  }
  return true;
}

bool QueryResults::read(std::chrono::milliseconds timeout) try {
  return detail::checked(client_->wait({&decision_, 1}, static_cast<int>(timeout.count()))) > 0;
} catch (const Error& error) {
  if (is_watching_) throw;
  throw incomplete(error);
}

}  // namespace agentgpu::client

int agentgpu_list(const char* socket, unsigned flags, agentgpu_list_callback callback, void* context) {
  using namespace agentgpu;
  return client::guarded([&] {
    if (callback == nullptr) throw std::invalid_argument("agentgpu_list needs a callback");
    if ((flags & ~AGENTGPU_LIST_OWNERLESS) != 0)
      throw std::invalid_argument("agentgpu_list got an unknown flag");
    client::QueryResults results(socket != nullptr ? socket : "");
    results.start({.is_ownerless = flags != 0});
    client::report_each(results, callback, context);
  });
}

struct agentgpu_finder {
  agentgpu::client::QueryResults results;
  bool has_asked = false;
};

int agentgpu_finder_connect(const char* socket, agentgpu_finder** finder) {
  using namespace agentgpu::client;
  return guarded([&] {
    if (finder == nullptr)
      throw std::invalid_argument("agentgpu_finder_connect needs a place for the finder");
    *finder = new agentgpu_finder{QueryResults(socket != nullptr ? socket : "")};
  });
}

int agentgpu_finder_has_news(agentgpu_finder* finder) {
  using namespace agentgpu::client;
  const int error = guarded([&] {
    finder->results.start({.only_news = true});
    skip_to_end(finder->results);
  });
  if (error != 0) return error;
  return !std::exchange(finder->has_asked, true) || finder->results.found() > 0 ? 1 : 0;
}

int agentgpu_finder_list(agentgpu_finder* finder, agentgpu_list_callback callback, void* context) {
  using namespace agentgpu::client;
  return guarded([&] {
    if (callback == nullptr) throw std::invalid_argument("agentgpu_finder_list needs a callback");
    finder->results.start({.is_orphan = true});
    if (!report_each(finder->results, callback, context)) skip_to_end(finder->results);
  });
}

void agentgpu_finder_disconnect(agentgpu_finder* finder) { delete finder; }
