/* What compiler/driver/Linker.cpp replaces under other names on Windows. */

// NOLINTBEGIN(bugprone-reserved-identifier)

/* LLVM's globals are never destroyed, since one thread may end the process while another is compiling. */
int __wrap_atexit(void (*destroy)(void)) {
  (void)destroy;
  return 0;
}

/* size_t is another type here, and so another letter in this function's name. */
__attribute__((naked)) void __wrap__ZN4llvm16FileOutputBuffer6createENS_9StringRefEyj(void) {
  __asm__("jmp __wrap__ZN4llvm16FileOutputBuffer6createENS_9StringRefEmj");
}

// NOLINTEND(bugprone-reserved-identifier)
