// One warp as 32 fibers. They take turns, and meet wherever a card's threads exchange registers.
#pragma once

#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

namespace emulator {

constexpr int kLanes = 32;
using Registers = std::array<unsigned, 6>;
using AllRegisters = std::array<Registers, kLanes>;

[[noreturn]] inline void fault(const char* what) {
  std::fprintf(stderr, "fault: %s\n", what);
  std::exit(3);
}

class Warp {
 public:
  int lane() const { return lane_; }

  void run(const std::function<void()>& body) {
    body_ = body;
    for (int lane = 0; lane < kLanes; lane++) {
      getcontext(&fibers_[lane]);
      fibers_[lane].uc_stack = {stacks_.data() + lane * kStackBytes, 0, kStackBytes};
      fibers_[lane].uc_link = &scheduler_;
      makecontext(&fibers_[lane], start, 0);
      fibers_[lane].uc_stack = {};  // or AddressSanitizer would forget its red zones at every switch
    }
    do {
      for (lane_ = 0; lane_ < kLanes; lane_++) swapcontext(&scheduler_, &fibers_[lane_]);
      for (const void* place : places_) {
        if (place != places_[0]) fault("the threads of a warp wait at different instructions");
      }
      received_ = posted_;
    } while (places_[0]);
  }

  // Returns what every lane posted. All must come from the same `place` in the code.
  const AllRegisters& exchange(const Registers& mine, const void* place) {
    posted_[lane_] = mine, places_[lane_] = place;
    swapcontext(&fibers_[lane_], &scheduler_);
    return received_;
  }

 private:
  static constexpr size_t kStackBytes = 1 << 18;
  static void start();

  std::function<void()> body_;
  std::vector<char> stacks_ = std::vector<char>(kLanes * kStackBytes);
  ucontext_t scheduler_, fibers_[kLanes];
  AllRegisters posted_, received_;
  const void* places_[kLanes];  // null once a lane has returned
  int lane_ = 0;
};

inline Warp warp;

inline void Warp::start() {
  warp.body_();
  warp.places_[warp.lane_] = nullptr;
}

}  // namespace emulator
