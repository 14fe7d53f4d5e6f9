// Enough of CUDA for g++ to compile the generated kernels. grid.cpp runs them.
#define __global__
#define __launch_bounds__(threads)
#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __int_as_float(bits) __builtin_bit_cast(float, (int)(bits))
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)
#define from_float16(x) (float)__builtin_bit_cast(_Float16, x)
#define to_float16(x) __builtin_bit_cast(unsigned short, (_Float16)(x))

// By declaration, because <math.h> is slow to parse.
#define UNARY(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(erf)
UNARY(floor) UNARY(rint)
#define powf __builtin_powf
#define pow __builtin_pow
#define fmaf __builtin_fmaf
#define fma __builtin_fma

struct Place { unsigned x; };
extern "C" Place blockIdx, threadIdx;
extern "C" void __syncthreads();
extern "C" unsigned long long exchange(unsigned long long value, unsigned gap);

template <class T> T __shfl_xor_sync(unsigned mask, T value, int gap) {
  static_assert(sizeof(T) >= 4, "CUDA shuffles nothing narrower than an int");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, gap);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
