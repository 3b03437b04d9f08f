// Checks the CUDA kernels on the host, under the emulation in emulation/.
#include "device.h"

int main(int argc, char** argv) {
  return checks::check_all({{"emulated CUDA", checks::run_on_device}}, argc, argv);
}
