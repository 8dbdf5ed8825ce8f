// Runs tasks on several threads, and lets a long call be interrupted.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <thread>
#include <vector>

#include "simd.h"

namespace excavate {

class Workers {
 public:
  // `check_signals` throws if the user has interrupted. It is only called on the calling thread.
  Workers(int threads, void (*check_signals)()) : threads_(threads), check_signals_(check_signals) {}

  int threads() const { return threads_; }
  bool failed() const { return failed_; }

  // Starts task(i) for each i below count, in order. `work` estimates the multiply-adds of all tasks together.
  template <class Task>
  void run(Index count, double work, Task task) {
    std::atomic<Index> next{0};
    std::exception_ptr failure;
    const auto caller = std::this_thread::get_id();
    auto drain = [&] {
      try {
        for (Index i; !failed_ && (i = next++) < count;) {
          task(i);
          if (std::this_thread::get_id() == caller) poll();
        }
      } catch (...) {
        if (!failed_.exchange(true)) failure = std::current_exception();
      }
    };
    if (threads_ == 1 || count < 2 || work < WORTH_WAKING_THREADS)
      drain();
    else
      on_all_threads([](void* body) { (*static_cast<decltype(drain)*>(body))(); }, &drain);
    if (failure) std::rethrow_exception(failure);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr double WORTH_WAKING_THREADS = 2e5;

  // Borrows the OpenMP pool that torch has loaded. Those threads spin after each torch operation,
  // so a pool of our own would fight them for cores.
  void on_all_threads(void (*body)(void*), void* argument) const {
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto torch_pool = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    if (torch_pool) return torch_pool(body, argument, threads_, 0);
    std::vector<std::thread> helpers;
    for (int t = 1; t < threads_; ++t) helpers.emplace_back(body, argument);
    body(argument);
    for (auto& helper : helpers) helper.join();
  }

  void poll() {
    if (Clock::now() - polled_ < std::chrono::milliseconds(100)) return;
    check_signals_();
    polled_ = Clock::now();
  }

  int threads_;
  std::atomic<bool> failed_{false};
  void (*check_signals_)();
  Clock::time_point polled_ = Clock::now();
};

}  // namespace excavate
