/* A stand-in for libnvidia-ml.so.1, below NVIDIA's real Python binding. nvml.py builds it, and writes the file
 * that it reads at each call. Names, layouts and errors follow NVIDIA's nvml.h. A function that is not here
 * fails as it would with an old driver, with NVML_ERROR_FUNCTION_NOT_FOUND. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE };
enum { MOST = 128, SLICES_PER_CARD = 7 };

typedef unsigned long long bytes;
typedef struct { bytes total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;

/* A card has the position -1. `mig` is -1 for one that cannot be cut, and `percent` for one that tells none. */
typedef struct {
    int card, position, mig, error, percent;
    bytes total, used;
    char uuid[96], name[96];
    unsigned count;
    Process processes[MOST];
} Device;

static int initialized;

/* Calls `matches` with each device in turn. Returns its handle, which is its line's number, or 0. */
static intptr_t find(int (*matches)(const Device *, intptr_t, int, int), int a, int b, Device *d) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    intptr_t line = 0, found = 0;
    if (fscanf(file, "%*d") != 0) abort();
    while (!found && fscanf(file, "%d %d %d %d %d %llu %llu %95s %95[^|]| %u", &d->card, &d->position, &d->mig,
                            &d->error, &d->percent, &d->total, &d->used, d->uuid, d->name, &d->count) == 10) {
        for (unsigned n = 0; n < d->count; n++)
            if (fscanf(file, "%u %llu", &d->processes[n].pid, &d->processes[n].used) != 2) abort();
        if (matches(d, ++line, a, b)) found = line;
    }
    fclose(file);
    return found;
}

static int is_at(const Device *d, intptr_t line, int card, int position) {
    return d->card == card && d->position == position;
}

static int is_line(const Device *d, intptr_t line, int wanted, int unused) { return line == wanted; }

#define DEVICE(handle) \
    Device d; \
    if (!initialized) return UNINITIALIZED; \
    if (!find(is_line, (intptr_t)(handle), 0, &d)) return INVALID_ARGUMENT; \
    if (d.error) return d.error

static int copy(char *target, unsigned length, const char *text) {
    if (strlen(text) >= length) return INSUFFICIENT_SIZE;
    strcpy(target, text);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    int error;
    if (fscanf(file, "%d", &error) != 1) abort();
    fclose(file);
    initialized = !error;
    return error;
}

int nvmlShutdown(void) { return initialized ? SUCCESS : UNINITIALIZED; }

const char *nvmlErrorString(int error) { return "An error that the binding has no words for"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    Device d;
    if (!initialized) return UNINITIALIZED;
    for (*count = 0; find(is_at, *count, -1, &d); ++*count) {}
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
    Device d;
    if (!initialized) return UNINITIALIZED;
    return (*handle = find(is_at, index, -1, &d)) ? d.error : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned length) {
    DEVICE(handle);
    return copy(name, length, d.name);
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned length) {
    DEVICE(handle);
    return copy(uuid, length, d.uuid);
}

int nvmlDeviceGetMemoryInfo(void *handle, Memory *memory) {
    DEVICE(handle);
    if (d.mig == 1) return NO_PERMISSION;
    if (!d.total) return NOT_SUPPORTED;
    *memory = (Memory){d.total, d.total - d.used, d.used};
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(void *handle, Utilization *utilization) {
    DEVICE(handle);
    if (d.percent < 0 || d.mig == 1 || d.position >= 0) return NOT_SUPPORTED;
    *utilization = (Utilization){d.percent, 100 - d.percent};
    return SUCCESS;
}

int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    DEVICE(handle);
    if (d.mig < 0) return NOT_SUPPORTED;
    *current = d.mig;
    *pending = !d.mig;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) {
    DEVICE(handle);
    *count = d.mig == 1 ? SLICES_PER_CARD : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, intptr_t *slice) {
    DEVICE(handle);
    if (d.mig != 1) return NOT_SUPPORTED;
    if (index >= SLICES_PER_CARD) return INVALID_ARGUMENT;
    return (*slice = find(is_at, d.card, index, &d)) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
    DEVICE(handle);
    unsigned room = *count;
    *count = d.count;
    if (room < d.count) return INSUFFICIENT_SIZE;
    if (d.count) memcpy(processes, d.processes, d.count * sizeof(Process));
    return SUCCESS;
}
