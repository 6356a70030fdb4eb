#include "tools/reference/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum { MAX_HELPERS = 63 };

typedef struct {
  bool (*task)(void *context, int64_t index);
  void *context;
  int64_t count;
  atomic_int_fast64_t next;
  atomic_bool failed;
} Queue;

static void *drain(void *argument) {
  Queue *queue = argument;
  for (int64_t index = queue->next++; index < queue->count && !queue->failed; index = queue->next++)
    if (!queue->task(queue->context, index))
      queue->failed = true;
  return NULL;
}

bool parallel_for(int64_t count, bool (*task)(void *context, int64_t index), void *context) {
  Queue queue = {.task = task, .context = context, .count = count};
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  pthread_t helpers[MAX_HELPERS];
  int started = 0;
  while (started < MAX_HELPERS && started + 1 < cores && started + 1 < count &&
         pthread_create(&helpers[started], NULL, drain, &queue) == 0)
    started++;
  drain(&queue);
  for (int i = 0; i < started; i++)
    pthread_join(helpers[i], NULL);
  return !queue.failed;
}
