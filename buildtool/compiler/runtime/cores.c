/* How many cores this process can really use. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "pool.h"

/* Tests point this at a folder of their own. */
#ifndef BT_SYSTEM_ROOT
#define BT_SYSTEM_ROOT ""
#endif

int bt_allowed_cores(void) {
    cpu_set_t sets[8]; /* room for 8,192 cores */
    int known = sched_getaffinity(0, sizeof sets, sets) == 0;
    long count = known ? CPU_COUNT_S(sizeof sets, sets) : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 1 ? (int)count : 1;
}

static void read_text(const char *folder, const char *name, char *text, size_t size) {
    char path[PATH_MAX];
    int fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
    int file = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = file < 0 ? 0 : read(file, text, size - 1);
    text[length > 0 ? length : 0] = 0;
    if (file >= 0) close(file);
}

/* Reads digits, and steps over the character after them. strtoll would tie the library to the builder's glibc. */
static long long next_number(const char **text) {
    long long number = 0;
    for (; **text >= '0' && **text <= '9'; ++*text) number = number < LLONG_MAX / 10 ? number * 10 + (**text - '0') : number;
    *text += **text != 0;
    return number;
}

/* One cgroup's quota in whole cores, rounded down since spinning workers would be throttled. INT_MAX if it has none. */
static int quota_of(const char *folder, int unified) {
    char text[64];
    const char *rest = text;
    read_text(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", text, sizeof text);
    const long long quota = next_number(&rest);
    if (!unified) {
        read_text(folder, "cpu.cfs_period_us", text, sizeof text);
        rest = text;
    }
    const long long period = next_number(&rest);
    if (quota <= 0 || period <= 0 || quota / period > INT_MAX) return INT_MAX;
    return quota < period ? 1 : (int)(quota / period);
}

/* Every ancestor's quota applies too. In a container, only the root of the hierarchy may be there to read. */
static int tightest_quota(const char *group, int unified) {
    const char *mount = unified ? BT_SYSTEM_ROOT "/sys/fs/cgroup" : BT_SYSTEM_ROOT "/sys/fs/cgroup/cpu";
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    int tightest = INT_MAX;
    for (;;) {
        int quota = quota_of(folder, unified);
        if (quota < tightest) tightest = quota;
        char *slash = strrchr(folder + strlen(mount), '/');
        if (!slash) return tightest;
        *slash = 0;
    }
}

static int lists_cpu(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (!strcmp(name, "cpu")) return 1;
    return 0;
}

int bt_usable_cores(void) {
    int cores = bt_allowed_cores();
    char text[8192];
    read_text(BT_SYSTEM_ROOT "/proc/self", "cgroup", text, sizeof text);
    /* Each line is "number:controllers:group", with no controllers in version 2. */
    for (char *lines = text, *group; (group = strsep(&lines, "\n"));) {
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group) continue;
        int unified = !*controllers;
        int quota = unified || lists_cpu(controllers) ? tightest_quota(group, unified) : INT_MAX;
        if (quota < cores) cores = quota;
    }
    return cores;
}
