/* What std::call_once needs. GCC's library has these variables too, but with thread storage of another kind. */

// NOLINTBEGIN(bugprone-reserved-identifier)
_Thread_local void *_ZSt15__once_callable;
_Thread_local void (*_ZSt11__once_call)(void);

void __once_proxy(void) { _ZSt11__once_call(); }
// NOLINTEND(bugprone-reserved-identifier)
