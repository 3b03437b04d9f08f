// Checks the CPU kernels on every instruction set that this processor has.
#include <cstdio>
#include <cstdlib>

#include "cases.h"
#include "cpu/cpu.h"

#ifdef OS_ENTRY  // built with a copy of the kernels on the stand-ins in avx512/
namespace onnx_stable::cpu {
void OS_ENTRY(const Problem&, const Pool&);
}
#endif

namespace {

using namespace checks;

const cpu::InstructionSet* sets_to_check() {
#ifdef OS_ENTRY
  static const cpu::InstructionSet sets[] = {{"stand-ins for AVX-512", cpu::OS_ENTRY}, {}};
  return sets;
#else
  return cpu::usable_instruction_sets();
#endif
}

void run_backwards(const void*, size_t tasks, void (*task)(void*, size_t), void* data) {
  while (tasks > 0) task(data, --tasks);
}

void run(const cpu::InstructionSet& set, const cpu::Pool& pool, Problem problem,
         const std::vector<Bytes>& inputs, std::vector<Bytes>& outputs) {
  for (size_t i = 0; i < inputs.size(); ++i) problem.input[i] = inputs[i].data();
  for (size_t i = 0; i < outputs.size(); ++i) {
    problem.output[i] = outputs[i].empty() ? nullptr : outputs[i].data();
  }
  set.run(problem, pool);
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<Runner> runners;
  for (const cpu::InstructionSet* set = sets_to_check(); set->name; ++set) {
    runners.push_back({set->name, [set](const Problem& problem, const auto& inputs, auto& outputs) {
                         std::vector<Bytes> again = outputs;
                         run(*set, {}, problem, inputs, outputs);
                         run(*set, {run_backwards, nullptr}, problem, inputs, again);
                         if (again == outputs) return;
                         std::printf("FAILED %s: %s depends on the order of its tasks\n", set->name,
                                     kSignatures[static_cast<int>(problem.op)].name);
                         std::exit(1);
                       }});
  }
  return check_all(runners, argc, argv);
}
