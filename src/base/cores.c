// How many cores this process may use. A container usually sees all of its host's cores, and is
// held to fewer by a quota of processor time.
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/threads.h"

// The numbers that start a file; zero where there is none.
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[PATH_MAX + 64], line[128] = "";
    (void)snprintf(path, sizeof(path), "/sys/fs/cgroup%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file && !fgets(line, sizeof(line), file)) line[0] = 0;
    if (file) (void)fclose(file);
    char *rest;
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

static long limit_by_quota(long cores, long quota, long period) {
    if (quota <= 0 || period <= 0) return cores;
    long allowed = (quota - 1) / period + 1;
    return allowed < cores ? allowed : cores;
}

// In cgroup v2, a quota on any ancestor binds too.
static long limit_by_cgroup_v2(long cores) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return cores;
    char line[PATH_MAX];
    while (fgets(line, sizeof(line), file)) {
        if (strncmp(line, "0::", 3) != 0) continue;
        char *folder = line + 3;
        for (char *end = folder + strcspn(folder, "\n"); end; end = strrchr(folder, '/')) {
            *end = 0;
            long numbers[2];
            read_numbers(folder, "cpu.max", numbers);
            cores = limit_by_quota(cores, numbers[0], numbers[1]);
        }
    }
    (void)fclose(file);
    return cores;
}

static long limit_by_cgroup_v1(long cores) {
    long quota[2], period[2];
    read_numbers("/cpu", "cpu.cfs_quota_us", quota);
    read_numbers("/cpu", "cpu.cfs_period_us", period);
    return limit_by_quota(cores, quota[0], period[0]);
}

int tn_available_cores(void) {
    cpu_set_t mask;
    long cores = sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask)
                                                                : sysconf(_SC_NPROCESSORS_ONLN);
    cores = limit_by_cgroup_v1(limit_by_cgroup_v2(cores));
    return cores < 1 ? 1 : (int)cores;
}
