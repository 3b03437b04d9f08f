// Checks the CPU kernels on every instruction set that this processor has.
#include <cstdio>
#include <cstdlib>

#include "cases.h"
#include "cpu/cpu.h"

namespace {

using namespace checks;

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
  for (const cpu::InstructionSet* set = cpu::usable_instruction_sets(); set->name; ++set) {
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
