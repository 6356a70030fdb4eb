#include "lib/os/machine.h"

#include "lib/os/windows/win32.h"

#include <bcrypt.h>
#include <errno.h>
#include <stdio.h>

/* GetVersionEx gives only the release that the host program declares that it knows. */
LONG NTAPI RtlGetVersion(OSVERSIONINFOW *version);

int64_t os_memory_bytes(void) {
  MEMORYSTATUSEX memory = {sizeof memory};
  GlobalMemoryStatusEx(&memory);
  return (int64_t)memory.ullTotalPhys;
}

double os_milliseconds(void) {
  LARGE_INTEGER now, frequency;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&frequency);
  return 1e3 * (double)now.QuadPart / (double)frequency.QuadPart;
}

int os_random(void *bytes, size_t size) {
  return BCryptGenRandom(NULL, bytes, size, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0 ? 0 : EIO;
}

void os_describe(char *text, size_t size) {
  OSVERSIONINFOW version = {sizeof version};
  RtlGetVersion(&version);
  bool is_wine = GetProcAddress(GetModuleHandleW(L"ntdll.dll"), "wine_get_version");
  snprintf(text, size, "Windows %lu.%lu.%lu x86_64%s", version.dwMajorVersion, version.dwMinorVersion,
           version.dwBuildNumber, is_wine ? " (Wine)" : "");
}
