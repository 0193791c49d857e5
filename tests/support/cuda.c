/* A stand-in for the part of libcuda.so.1 that release_tests/gpu_check.py calls. A process that allocates leaves
 * its device and its bytes in a file, from which test_gpu_check.py makes NVML's stand-in show them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags) { return *getenv("CUDA_VISIBLE_DEVICES") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = strchr(getenv("CUDA_VISIBLE_DEVICES"), ',') ? 2 : 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = atoi(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemsetD8_v2(unsigned long long block, unsigned char value, size_t size) { return 0; }
int cuCtxSynchronize(void) { return usleep(10000); }

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memcpy(uuid, "\0\0\0\0\x11\x11\x22\x22\x33\x33\x44\x44\x55\x55\x66\x66", 16);
    uuid[1] = device;
    return 0;
}

int cuMemAlloc_v2(unsigned long long *block, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s-%d-%s-%zu", getenv("NVML_STAND_IN"), getpid(), getenv("CUDA_VISIBLE_DEVICES"), size);
    return fclose(fopen(path, "w"));
}
