#include "python/native/outbox.hpp"

#include <array>
#include <chrono>
#include <string>
#include <tuple>
#include <utility>

namespace agentgpu::python {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPatience{30};     // With a daemon that takes nothing.
constexpr std::chrono::milliseconds kGlance{20};  // Between two looks for Ctrl-C.

// Returns how many went in, or an error.
int submit(agentgpu_client* client, const Input* inputs, size_t count) {
  const int taken = agentgpu_submit(client, inputs, count);
  return taken == AGENTGPU_ERROR_FULL ? 0 : taken;
}

void drop_decisions(Client& client) {
  const nb::gil_scoped_release released;
  std::array<Decision, 64> decisions;
  std::ignore = client.wait(decisions, kGlance);
}

}  // namespace

void Outbox::check_room(size_t inputs) const {
  if (size_ + inputs <= kInputsMax) return;
  throw Error(AGENTGPU_ERROR_FULL, std::to_string(size_) + " inputs wait behind a full ring, and " +
                                       std::to_string(inputs) + " more would pass the limit of " +
                                       std::to_string(kInputsMax) + "; read decisions, or send fewer");
}

void Outbox::send(agentgpu_client* client, const Input& input, nb::handle key) {
  detail::checked(flush(client));
  if (size_ == 0 && detail::checked(submit(client, &input, 1)) == 1) return;
  check_room(1);
  Parcel parcel{{input}, {nb::borrow(key)}, {input.values, input.values + input.value_count}};
  parcel.inputs[0].values = parcel.values.data();
  parcels_.push_back(std::move(parcel));
  ++size_;
}

const Parcel& Outbox::send(agentgpu_client* client, Parcel& parcel) {
  detail::checked(flush(client));
  check_room(parcel.inputs.size());
  if (size_ == 0) parcel.sent = detail::checked(submit(client, parcel.inputs.data(), parcel.inputs.size()));
  if (parcel.sent == parcel.inputs.size()) return parcel;
  const Parcel& waiting = parcels_.emplace_back(std::move(parcel));
  size_ += waiting.inputs.size() - waiting.sent;
  return waiting;
}

int Outbox::flush(agentgpu_client* client) {
  for (; size_ != 0; parcels_.pop_front()) {
    Parcel& parcel = parcels_.front();
    const int taken = submit(client, &parcel.inputs[parcel.sent], parcel.inputs.size() - parcel.sent);
    if (taken < 0) return taken;
    parcel.sent += taken;
    size_ -= taken;
    if (parcel.sent < parcel.inputs.size()) break;
  }
  return 0;
}

void Outbox::drain(Client& client) try {
  for (auto progress_at = Clock::now(); size_ != 0;) {
    const size_t before = size_;
    detail::checked(flush(client.get()));
    if (size_ < before) {
      progress_at = Clock::now();
    } else if (Clock::now() - progress_at < kPatience) {
      drop_decisions(client);
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    } else {
      throw Error(AGENTGPU_ERROR_NO_DAEMON,
                  std::string("the daemon took none in ").append(std::to_string(kPatience.count())) + " s");
    }
  }
} catch (const Error& error) {
  throw Error(error.code(), std::to_string(size_) + " inputs were never sent: " + error.what());
}

}  // namespace agentgpu::python
