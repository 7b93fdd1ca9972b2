// One product of csrc/linear, from stdin to stdout, for emulators and sanitizers. See tests/weights/test_products.py.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "linear/kernels.cpp"

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> numbers(count);
  if (std::fread(numbers.data(), sizeof(T), count, stdin) != count) std::exit(1);
  return numbers;
}

int main() {
  const auto header = read<int64_t>(4);
  const int64_t is_bfloat16 = header[0], rows = header[1], depth = header[2], columns = header[3];
  const auto x = read<float>(rows * depth);
  const auto weights = read<uint16_t>(columns * depth);
  const auto bias = read<float>(columns);
  std::vector<float> out(rows * columns);

  const kvpack::LinearKernels& kernels = kvpack::KVPACK_ISA::kLinearKernels;
  const kvpack::Multiply multiply = is_bfloat16 ? kernels.bfloat16 : kernels.float16;
  const kvpack::Product product{x.data(), weights.data(), bias.data(), out.data(), rows, depth, columns, columns};
  multiply(product, 0, columns / 3);
  multiply(product, columns / 3, columns);
  return std::fwrite(out.data(), sizeof(float), out.size(), stdout) != out.size();
}
