/* A stand-in for libnvidia-ml.so.1, which the real pynvml loads in any process.

   It is set up through the environment:
     CARDS      A letter for each card: g is good, h is held by another process, and l is lost.
     CARD_NAME  The name of every card.
     NVML_LOG   A file that gets a line whenever the driver has to start.
   With -DBEFORE_510, it lacks the function that driver 510 added. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, TOO_SMALL = 7, LOST = 15 };

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu, compute; } Process;

static int users;

static const char *setting(const char *name, const char *usual) {
    return getenv(name) ? getenv(name) : usual;
}

/* A card's handle is its number plus 1. */
static char kind_of(long handle) { return setting("CARDS", "gg")[handle - 1]; }

static int status(void) { return users ? SUCCESS : UNINITIALIZED; }

int nvmlInitWithFlags(unsigned flags) {
    if (__sync_fetch_and_add(&users, 1) == 0) {
        FILE *log = fopen(setting("NVML_LOG", "/dev/null"), "a");
        fputs("start\n", log);
        fclose(log);
    }
    return SUCCESS;
}

int nvmlShutdown(void) {
    __sync_fetch_and_sub(&users, 1);
    return SUCCESS;
}

const char *nvmlErrorString(int error) { return "Unknown Error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = strlen(setting("CARDS", "gg"));
    return status();
}

int nvmlDeviceGetHandleByIndex_v2(unsigned number, long *handle) {
    *handle = number + 1;
    return kind_of(*handle) == 'l' ? LOST : status();
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08lx", handle);
    return status();
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    snprintf(text, size, "%s", setting("CARD_NAME", "Simulated"));
    return status();
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    return NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    *memory = (Memory){16ULL << 30, 15ULL << 30, 1ULL << 30};
    return status();
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned *percentages) {
    percentages[0] = 75;
    percentages[1] = 10;
    return status();
}

#ifndef BEFORE_510
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = kind_of(handle) == 'h';
    if (room < *count) {
        return TOO_SMALL;
    }
    if (*count) {
        processes[0] = (Process){4000001, 3000000000ULL, -1u, -1u};
    }
    return status();
}
#endif
