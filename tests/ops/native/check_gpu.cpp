// Checks the CUDA kernels on a GPU, launched directly and from a captured graph. Then times each
// beside a device-to-device copy that reads and writes as many bytes.
#include <algorithm>
#include <stdexcept>

#include "device.h"

namespace {

using namespace checks;

// In the strictest mode, as onnxruntime captures. The second replay finds the first one's scratch.
void from_a_graph(const std::function<void()>& queue, bool keeps_inputs) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  must(cudaStreamBeginCapture(the_stream(), cudaStreamCaptureModeGlobal));
  queue();
  must(cudaStreamEndCapture(the_stream(), &graph));
  must(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  for (int i = 0; i <= keeps_inputs; ++i) must(cudaGraphLaunch(replay, the_stream()));
  must(cudaStreamSynchronize(the_stream()));
  must(cudaGraphExecDestroy(replay));
  must(cudaGraphDestroy(graph));
}

// The best time of one call, in microseconds.
double time_of(const std::function<void()>& call) {
  constexpr int kCalls = 10;
  cudaEvent_t start, stop;
  must(cudaEventCreate(&start));
  must(cudaEventCreate(&stop));
  float best = INFINITY;
  for (int round = 0; round < 10; ++round) {
    must(cudaEventRecord(start, the_stream()));
    for (int i = 0; i < kCalls; ++i) call();
    must(cudaEventRecord(stop, the_stream()));
    must(cudaEventSynchronize(stop));
    float milliseconds = 0;
    must(cudaEventElapsedTime(&milliseconds, start, stop));
    best = std::min(best, milliseconds);
  }
  must(cudaEventDestroy(start));
  must(cudaEventDestroy(stop));
  return best * 1000 / kCalls;
}

// N(0, 9) values, repeated: drawing tens of millions in long double would take minutes.
Bytes normal_bytes(Type type, int64_t count) {
  const Bytes sample = encode(type, draw_inputs({Op::Expm1, {{10007}}, {}, type})[0]);
  Bytes bytes(count * size_of(type));
  for (size_t at = 0; at < bytes.size(); at += sample.size()) {
    std::copy_n(sample.begin(), std::min(sample.size(), bytes.size() - at), bytes.begin() + at);
  }
  return bytes;
}

// A case with its tensors on the device.
struct Loaded {
  Problem problem;
  std::deque<DeviceBytes> tensors;
  size_t bytes = 0;  // of all inputs and outputs

  explicit Loaded(const Case& test)
      : problem(plan(test.signature(), test.attributes, test.type, test.shapes)) {
    const auto tensor = [&](const Shape& shape) {
      bytes += element_count(shape) * size_of(test.type);
      return tensors.emplace_back(normal_bytes(test.type, element_count(shape))).data();
    };
    const auto results = output_shapes(test.signature(), test.attributes, test.shapes);
    for (size_t i = 0; i < test.shapes.size(); ++i) problem.input[i] = tensor(test.shapes[i]);
    for (size_t i = 0; i < results.size(); ++i) problem.output[i] = tensor(results[i]);
  }

  void run() const { onnx_stable::cuda::run(problem, {}, the_stream()); }
};

void time_case(const Case& test) {
  const Loaded loaded(test);
  const Bytes half(loaded.bytes / 2);
  const DeviceBytes from(half), to(half);
  const double kernel = time_of([&] { loaded.run(); });
  const double copy = time_of([&] {
    must(cudaMemcpyAsync(to.data(), from.data(), half.size(), cudaMemcpyDeviceToDevice,
                         the_stream()));
  });
  std::printf("| %s | %.1f | %.0f | %.0f%% |\n", test.describe().c_str(), kernel,
              loaded.bytes / kernel / 1000, 100 * copy / kernel);
}

void time_all() {
  const Shape row_shapes[] = {
      {65536, 256}, {256, 50257}, {1600000, 10}, {48, 21, 128, 128}, {1, 1 << 24}};
  std::puts("\n| Case | us | GB/s | Share of copy bandwidth |\n|---|---|---|---|");
  for (const Signature& signature : kSignatures) {
    if (signature.family == Family::Program) continue;  // its time is that of its program
    const bool on_rows = runs_on_rows(signature.family);
    std::vector<Shape> shapes{signature.family == Family::Elementwise ? Shape{1 << 24}
                                                                      : Shape{8, 256, 256}};
    if (on_rows) shapes.assign(std::begin(row_shapes), std::end(row_shapes));
    for (const Shape& shape : shapes) {
      for (Type type : {Type::Float16, Type::BFloat16, Type::Float32, Type::Float64}) {
        time_case({signature.op,
                   std::vector<Shape>(signature.inputs, shape),
                   {on_rows ? Shape{1} : Shape{}},
                   type});
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  cudaDeviceProp device;
  if (const cudaError_t error = cudaGetDeviceProperties(&device, 0)) {
    std::printf("No usable GPU: %s\n", cudaGetErrorString(error));
    return 2;
  }
  std::vector<Runner> runners{{device.name, run_on_device<at_once>}};
  if (device.memoryPoolsSupported) {
    // onnxruntime too runs a model before it captures it. That makes the pool of scratch memory.
    const Loaded first({Op::LogMatMulExp, {{64, 64}, {64, 64}}});
    first.run();
    must(cudaStreamSynchronize(the_stream()));
    runners.push_back({"a captured graph", run_on_device<from_a_graph>});
  } else {
    std::puts("This device has no memory pools, so no graph is captured.");
  }
  const int status = check_all(runners, argc, argv);
  if (status == 0 && argc == 1) time_all();
  return status;
} catch (const std::runtime_error& error) {
  std::printf("FAILED: %s\n", error.what());
  return 1;
}
