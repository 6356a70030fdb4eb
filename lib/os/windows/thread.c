/* Windows' initial lock and once are all zeros. */
#include "lib/os/thread.h"

#include "lib/os/windows/win32.h"

#include <process.h>

_Static_assert(sizeof(OsMutex) >= sizeof(SRWLOCK) && sizeof(OsOnce) >= sizeof(INIT_ONCE), "their room");

void os_mutex_lock(OsMutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void os_mutex_unlock(OsMutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void os_once(OsOnce *once, void (*function)(void)) {
  BOOL is_first;
  if (InitOnceBeginInitialize((INIT_ONCE *)once, 0, &is_first, NULL) && is_first) {
    function();
    InitOnceComplete((INIT_ONCE *)once, 0, NULL);
  }
}

static unsigned run_thread(void *data) {
  const OsThread *thread = data;
  thread->work(thread->data);
  return 0;
}

bool os_thread_start(OsThread *thread, void (*work)(void *data), void *data) {
  enum { STACK_BYTES = 8 << 20 }; /* as on Linux */
  *thread = (OsThread){.work = work, .data = data};
  thread->handle = _beginthreadex(NULL, STACK_BYTES, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
  return thread->handle;
}

void os_thread_join(OsThread *thread) {
  WaitForSingleObject((HANDLE)thread->handle, INFINITE);
  CloseHandle((HANDLE)thread->handle);
}

void os_at_thread_exit(OsThreadExit *exit, void (*function)(void *data), void *data) {
  static OsMutex creating;
  os_mutex_lock(&creating);
  DWORD key = exit->has_key ? exit->key : FlsAlloc(function);
  if (key != FLS_OUT_OF_INDEXES) {
    *exit = (OsThreadExit){key, true};
    FlsSetValue(key, data);
  }
  os_mutex_unlock(&creating);
}

int os_core_count(void) {
  DWORD_PTR allowed, all;
  return GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed ? __builtin_popcountll(allowed) : 1;
}
