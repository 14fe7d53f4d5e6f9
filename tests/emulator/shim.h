// Enough of CUDA for g++ to run the generated kernels. A kernel that shuffles gets a fibre for each lane of
// a warp; the rest are plain loops. Threads run in either order, so that a dependence on order shows.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(threads)
#define __device__
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define from_float16(x) (float)__builtin_bit_cast(_Float16, x)
#define to_float16(x) __builtin_bit_cast(unsigned short, (_Float16)(x))
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define sqrtf __builtin_sqrtf
#define sqrt __builtin_sqrt
#define expf __builtin_expf
#define exp __builtin_exp
#define expm1f __builtin_expm1f
#define expm1 __builtin_expm1
#define logf __builtin_logf
#define log __builtin_log
#define log1pf __builtin_log1pf
#define log1p __builtin_log1p
#define sinf __builtin_sinf
#define sin __builtin_sin
#define cosf __builtin_cosf
#define cos __builtin_cos
#define tanhf __builtin_tanhf
#define tanh __builtin_tanh
#define erff __builtin_erff
#define erf __builtin_erf
#define floorf __builtin_floorf
#define floor __builtin_floor
#define rintf __builtin_rintf
#define rint __builtin_rint
#define powf __builtin_powf
#define pow __builtin_pow
#define __int_as_float(bits) __builtin_bit_cast(float, (int)(bits))
#define __longlong_as_double(bits) __builtin_bit_cast(double, bits)

static struct { unsigned x; } blockIdx, threadIdx;

namespace shim {
constexpr unsigned WARP = 32;
static jmp_buf scheduler, fibres[WARP];
static char stacks[WARP][1 << 15];
static unsigned shuffles[WARP];
static unsigned long long posted[2][WARP];
static bool finished[WARP];
static void (*body)(void**);
static void** arguments;

// ucontext only gives each fibre its stack: swapcontext costs a system call, and _longjmp does not.
__attribute__((noinline)) static void switch_to(jmp_buf to, jmp_buf from) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void serve_lane(int lane) {
  for (;;) {
    switch_to(scheduler, fibres[lane]);
    body(arguments);
    finished[lane] = true;
  }
}

static void start_fibre(int lane) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
  makecontext(&context, (void (*)())serve_lane, 1, lane);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// Returns false if some lanes left while others still waited for them in a shuffle.
static bool run_warp(unsigned first, bool reverse) {
  for (unsigned lane = 0; lane < WARP; ++lane) finished[lane] = shuffles[lane] = 0;
  for (;;) {
    unsigned done = 0;
    for (unsigned turn = 0; turn < WARP; ++turn) {
      unsigned lane = reverse ? WARP - 1 - turn : turn;
      threadIdx.x = first + lane;
      switch_to(fibres[lane], scheduler);
      done += finished[lane];
    }
    if (done) return done == WARP;
  }
}
}  // namespace shim

template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
  static_assert(sizeof(T) >= 4, "CUDA shuffles nothing narrower than an int");
  using namespace shim;
  unsigned lane = threadIdx.x % WARP, round = shuffles[lane]++ % 2;
  __builtin_memcpy(&posted[round][lane], &value, sizeof value);
  switch_to(scheduler, fibres[lane]);
  __builtin_memcpy(&value, &posted[round][lane + delta < WARP ? lane + delta : lane], sizeof value);
  return value;
}

extern "C" bool run_grid(void (*kernel)(void**), void** pointers, unsigned blocks, unsigned threads,
                         bool has_shuffles, bool reverse) {
  shim::body = kernel;
  shim::arguments = pointers;
  for (unsigned lane = 0; has_shuffles && lane < shim::WARP; ++lane) shim::start_fibre(lane);
  unsigned width = has_shuffles ? shim::WARP : 1, count = blocks * threads / width;
  for (unsigned turn = 0; turn < count; ++turn) {
    unsigned thread = (reverse ? count - 1 - turn : turn) * width;
    blockIdx.x = thread / threads;
    threadIdx.x = thread % threads;
    if (!has_shuffles) kernel(pointers);
    else if (!shim::run_warp(thread % threads, reverse)) return false;
  }
  return true;
}
