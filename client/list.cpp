// agentgpu_list: the sessions of a namespace, a page at a time.
#include <memory>
#include <vector>

#include "client/attachment.hpp"
#include "client/error.hpp"

namespace agentgpu::client {
namespace {

constexpr size_t kBatch = 64;

class Listing {
 public:
  Listing(const std::string& socket, agentgpu_list_callback callback, void* context)
      : client_(socket, std::nullopt), callback_(callback), context_(context) {}

  // Returns the next page's cursor, or 0 if the listing is over.
  uint64_t read_page(uint64_t cursor, bool ownerless) {
    client_.submit_list(cursor, ownerless);
    for (;;) {
      for (const Decision& decision : next_batch()) {
        if (decision.status == AGENTGPU_REFUSED) {
          throw std::runtime_error(std::string("the daemon refused: ") +
                                   agentgpu_reason_text(decision.reason));
        }
        if ((decision.flags & AGENTGPU_NOTICE) == 0) return decision.run;
        if (!report(decision)) return 0;
      }
    }
  }

 private:
  std::span<Decision> next_batch() {
    const size_t count = detail::checked(client_.wait(batch_, kPatienceNs / 1'000'000));
    if (count == 0) throw Error(AGENTGPU_ERROR_NO_DAEMON, "the daemon gave no answer within 10 s");
    return std::span(batch_).first(count);
  }

  // Returns whether the caller wants more.
  bool report(const Decision& decision) {
    const agentgpu_listed listed{.session = decision.session,
                                 .run = decision.run,
                                 .key = decision.key,
                                 .program = client_.name_text(decision.program),
                                 .state = client_.name_text(decision.state),
                                 .key_bytes = decision.key_bytes,
                                 .version = decision.version,
                                 .is_final = (decision.flags & AGENTGPU_FINAL) != 0,
                                 .is_owned = (decision.flags & AGENTGPU_OWNED) != 0};
    return callback_(&listed, context_) == 0;
  }

  Attachment client_;
  agentgpu_list_callback callback_;
  void* context_;
  std::vector<Decision> batch_ = std::vector<Decision>(kBatch);
};

void read_all(Listing& listing, bool ownerless) try {
  for (uint64_t cursor = listing.read_page(0, ownerless); cursor != 0;) {
    cursor = listing.read_page(cursor, ownerless);
  }
} catch (const Error& error) {
  // A cursor means nothing to the next daemon.
  throw Error(error.code(), std::string("the listing is incomplete: ") + error.what() + "; list again");
}

}  // namespace
}  // namespace agentgpu::client

int agentgpu_list(const char* socket, unsigned flags, agentgpu_list_callback callback, void* context) {
  using namespace agentgpu;
  return client::guarded([&] {
    if (callback == nullptr) throw std::invalid_argument("agentgpu_list needs a callback");
    if ((flags & ~AGENTGPU_LIST_OWNERLESS) != 0)
      throw std::invalid_argument("agentgpu_list got an unknown flag");
    const auto listing = std::make_unique<client::Listing>(shm::socket_path(socket != nullptr ? socket : ""),
                                                           callback, context);
    client::read_all(*listing, flags != 0);
  });
}
