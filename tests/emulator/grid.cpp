// Runs a grid. A kernel whose threads cooperate gets a fibre for each thread of a block; the rest are plain loops.
// Threads run in either order, and a warp runs on to its next barrier before another starts, so that a missing
// barrier or a dependence on order shows.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include "shim.h"

Place blockIdx, threadIdx;

constexpr unsigned WARP = 32, THREADS = 256;
enum Stop { FINISHED, BARRIER, SHUFFLE, DIVERGED };
static jmp_buf scheduler, fibres[THREADS];
static char stacks[THREADS][(1 << 16) + 192];  // The odd size keeps their tops out of one cache set.
static Stop stop;
static unsigned shuffles[THREADS];
static unsigned long long posted[2][THREADS];
static void (*body)(void**);
static void** arguments;

// ucontext only gives each fibre its stack: swapcontext costs a system call, and _longjmp does not.
__attribute__((noinline)) static void switch_to(jmp_buf to, jmp_buf from) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void pause(Stop why) {
  stop = why;
  switch_to(scheduler, fibres[threadIdx.x]);
}

static void serve() {
  for (;;) {
    pause(FINISHED);
    body(arguments);
  }
}

static void start_fibre(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  shuffles[thread] = 0;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void __syncthreads() { pause(BARRIER); }

unsigned long long exchange(unsigned long long value, unsigned gap) {
  unsigned thread = threadIdx.x, round = shuffles[thread]++ % 2;
  posted[round][thread] = value;
  pause(SHUFFLE);
  return posted[round][thread ^ (gap % WARP)];
}

// Runs `count` things in order. They must all stop for the same reason.
template <class Run> static Stop in_step(unsigned count, bool reverse, Run run) {
  Stop first = run(reverse ? count - 1 : 0);
  for (unsigned turn = 1; turn < count; ++turn)
    if (run(reverse ? count - 1 - turn : turn) != first) return DIVERGED;
  return first;
}

static Stop run_warp(unsigned warp, bool reverse) {
  auto run_lane = [&](unsigned lane) {
    threadIdx.x = warp * WARP + lane;
    switch_to(fibres[threadIdx.x], scheduler);
    return stop;
  };
  for (;;)
    if (Stop why = in_step(WARP, reverse, run_lane); why != SHUFFLE) return why;
}

// Returns false if some threads missed a shuffle or a barrier at which others waited.
extern "C" bool run_grid(void (*kernel)(void**), void** pointers, unsigned blocks, bool cooperates, bool reverse) {
  body = kernel;
  arguments = pointers;
  for (unsigned thread = 0; cooperates && thread < THREADS; ++thread) start_fibre(thread);
  auto run_thread = [&](unsigned thread) { return threadIdx.x = thread, kernel(pointers), FINISHED; };
  auto run_block = [&](unsigned block) {
    blockIdx.x = block;
    if (!cooperates) return in_step(THREADS, reverse, run_thread);
    for (;;)
      if (Stop why = in_step(THREADS / WARP, reverse, [&](unsigned warp) { return run_warp(warp, reverse); });
          why != BARRIER)
        return why;
  };
  return in_step(blocks, reverse, run_block) == FINISHED;
}
