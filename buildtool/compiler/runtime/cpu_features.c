/* Refuses a CPU that lacks the package's instructions. This file is baseline code, so it runs on any. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the operating system must be saving, as bits of XCR0. */
enum { YMM = 0x6, ZMM = 0xe6, TILES = 0x60000 };

static const struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, registers;
} features[] = {
    {"ssse3", 1, 0, ECX, 9, 0},           {"fma", 1, 0, ECX, 12, YMM},
    {"cx16", 1, 0, ECX, 13, 0},           {"sse4_1", 1, 0, ECX, 19, 0},
    {"sse4_2", 1, 0, ECX, 20, 0},         {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},         {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},         {"bmi1", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},          {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},      {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},     {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},     {"avx512_vnni", 7, 0, ECX, 11, ZMM},
    {"avx_vnni", 7, 1, EAX, 4, YMM},      {"avx512_bf16", 7, 1, EAX, 5, ZMM},
    {"lahf_lm", 0x80000001, 0, ECX, 0, 0}, {"abm", 0x80000001, 0, ECX, 5, 0},
    {"amx_bf16", 7, 0, EDX, 22, TILES},   {"amx_tile", 7, 0, EDX, 24, TILES},
    {"amx_int8", 7, 0, EDX, 25, TILES},
};

static int cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    if (!__get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX])) return 0;
    return words[word] >> bit & 1;
}

static unsigned saved_registers(void) {
    unsigned low = 0, high;
    if (cpuid_bit(1, 0, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static int has_feature(const char *name, unsigned saved) {
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (!strcmp(name, features[i].name))
            return (saved & features[i].registers) == features[i].registers &&
                   cpuid_bit(features[i].leaf, features[i].subleaf, features[i].word, features[i].bit);
    return 0;
}

/* Linux kills a process that uses AMX's tile registers without asking for permission. */
static int may_use(const char *feature) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return strcmp(feature, "amx_tile") || !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}

#else
#include <sys/auxv.h>

static unsigned saved_registers(void) { return 0; }
static int may_use(const char *feature) { return feature != NULL; }

static int has_feature(const char *name, unsigned saved) {
    (void)saved;
    unsigned long bit = !strcmp(name, "fp") ? HWCAP_FP : !strcmp(name, "asimd") ? HWCAP_ASIMD
                        : !strcmp(name, "asimddp") ? HWCAP_ASIMDDP : 0;
    return (getauxval(AT_HWCAP) & bit) != 0;
}
#endif

buildtool_status bt_check_cpu(buildtool_error *error) {
    char missing[512] = "";
    unsigned saved = saved_registers();
    for (const char *const *name = bt_the_program.cpu_features; name && *name; name++) {
        size_t used = strlen(missing);
        if (!has_feature(*name, saved))
            snprintf(missing + used, sizeof missing - used, "%s%s", used ? ", " : "", *name);
        else if (!may_use(*name))
            return bt_fail(error, BUILDTOOL_UNSUPPORTED,
                           "this package was built for %s, but the kernel refused this process the tile registers "
                           "(error %d); that needs Linux 5.16, and no small alternate signal stacks",
                           bt_the_program.target, errno);
    }
    if (!*missing) return BUILDTOOL_OK;
    return bt_fail(error, BUILDTOOL_UNSUPPORTED, "this package was built for %s, but this CPU lacks %s",
                   bt_the_program.target, missing);
}
