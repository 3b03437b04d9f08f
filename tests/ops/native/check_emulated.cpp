// Checks the CUDA kernels on the host, under the emulation in emulation/.
#include "device.h"

int main(int argc, char** argv) {
  const auto on_each_device_in_turn = [](auto&&... arguments) {
    static int calls = 0;
    checks::must(cudaSetDevice(++calls / 11 % 2));
    checks::run_on_device<checks::at_once>(arguments...);
  };
  return checks::check_all({{"emulated CUDA", on_each_device_in_turn}}, argc, argv);
}
