// The connections on the cluster's port that have yet to show the key. When there are too many, the oldest is
// cut off. A machine shows the key within a round trip or two, so those who lack it can't keep it out.
#pragma once

#include <sys/socket.h>

#include <list>
#include <mutex>

#include "shm/limits.hpp"

namespace agentgpu::daemon {

class Handshakes {
 public:
  // After a takeover, every client connects at once.
  static constexpr size_t kMax = 2 * limits::kClients;

  // It must go before its socket is closed.
  class Entry {
   public:
    Entry(Handshakes& all, int socket) : all_(all), socket_(socket) {
      const std::scoped_lock lock(all.mutex_);
      if (all.entries_.size() == kMax) all.entries_.front()->cut_off();
      place_ = all.entries_.insert(all.entries_.end(), this);
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() {
      const std::scoped_lock lock(all_.mutex_);
      if (!is_cut_off_) all_.entries_.erase(place_);
    }

    [[nodiscard]] bool is_cut_off() const {
      const std::scoped_lock lock(all_.mutex_);
      return is_cut_off_;
    }

   private:
    void cut_off() {
      ::shutdown(socket_, SHUT_RDWR);
      all_.entries_.erase(place_);
      is_cut_off_ = true;
    }

    Handshakes& all_;
    int socket_;
    std::list<Entry*>::iterator place_;
    bool is_cut_off_ = false;
  };

 private:
  std::mutex mutex_;
  std::list<Entry*> entries_;  // The oldest first.
};

}  // namespace agentgpu::daemon
