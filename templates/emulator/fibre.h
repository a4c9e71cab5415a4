// Stacks to switch between. On x86-64 a few instructions do it; swapcontext, ten times slower, serves elsewhere.
#pragma once

#if !defined(__x86_64__) || !defined(__ELF__)
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include <ucontext.h>
#endif
#include <sys/mman.h>

#include <cstddef>

namespace emu {

constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD_BYTES = 16 << 10;

inline char* new_stack() {
  void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) return nullptr;
  mprotect(stack, STACK_GUARD_BYTES, PROT_NONE);
  return static_cast<char*>(stack);
}

#if defined(__x86_64__) && defined(__ELF__)

extern "C" __attribute__((visibility("hidden"))) void emu_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl emu_switch_stack
  .hidden emu_switch_stack
emu_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

struct Fibre {
  void* top;
  void prepare(char* stack, size_t bytes, void (*start)()) {
    // Six saved registers, the address to return to, and a word that leaves the stack aligned as after a call.
    void** words = reinterpret_cast<void**>(stack + bytes) - 8;
    words[6] = reinterpret_cast<void*>(start);
    top = words;
  }
  void switch_to(Fibre& next) { emu_switch_stack(&top, next.top); }
};

#else

struct Fibre {
  ucontext_t context;
  void prepare(char* stack, size_t bytes, void (*start)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, start, 0);
  }
  void switch_to(Fibre& next) { swapcontext(&context, &next.context); }
};

#endif

}  // namespace emu
