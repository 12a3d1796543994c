/* checks CHECK COUNT WEIGHTS OTHER_WEIGHTS */
#include "checks.h"

#include <dlfcn.h>

const char *weights, *other_weights;

void prepare_forward(forward_call *f, int64_t batch) {
    for (int64_t i = 0; i < 4 * batch; i++) f->x[i] = (float)i;
    for (int64_t i = 0; i < batch; i++) f->ids[i] = (i + batch) % 10;
    f->shape[0] = f->output_shape[0] = batch;
    f->shape[1] = f->output_shape[1] = 4;
    f->inputs[0] = (buildtool_tensor){f->x, {DEVICE, 0}, 2, {BUILDTOOL_FLOAT, 32, 1}, f->shape, NULL, 0};
    f->inputs[1] = (buildtool_tensor){f->ids, {DEVICE, 0}, 1, {BUILDTOOL_INT, 64, 1}, f->shape, NULL, 0};
    f->output = (buildtool_tensor){f->y, {DEVICE, 0}, 2, {BUILDTOOL_FLOAT, 32, 1}, f->output_shape, NULL, 0};
    f->call = (buildtool_call){.size = sizeof f->call,
                               .inputs = f->inputs,
                               .outputs = &f->output,
                               .input_count = 2,
                               .output_count = 1,
                               .flags = BUILDTOOL_WAIT};
}

int scale_seen(const forward_call *f) {
    const char *output = (const char *)f->output.data + f->output.byte_offset;
    for (int scale = 2; scale <= 5; scale += 3) {
        int right = 1;
        for (int64_t i = 0; i < 4 * f->shape[0]; i++) {
            float expected = (float)((4 * f->ids[i / 4] + i % 4) * scale + i);
            right &= !memcmp(output + 4 * i, &expected, 4);
        }
        if (right) return scale;
    }
    return 0;
}

#ifdef TOY_GPU
stand_in_state *driver;
int toy_on_launch(const char *, int64_t, void **), toy_argument_bytes(const char *, int *);
#endif

void plug_in_driver(void) {
#ifdef TOY_GPU
    driver = dlsym(dlopen(STAND_IN_PATH, RTLD_NOW), "stand_in");
    EXPECT(driver);
    driver->on_launch = toy_on_launch;
    driver->argument_bytes = toy_argument_bytes;
#endif
}

uint64_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + 1;
    return *state >> 33;
}

#ifndef WITH_LIBFUZZER
int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(long);
    } checks[] = {
        {"api", check_api},         {"allocation_failures", check_allocation_failures},
        {"threads", check_threads}, {"cycles", check_cycles},
        {"fuzzing", check_fuzzing},
#ifndef TOY_GPU
        {"pool", check_pool},       {"fork", check_fork},
#endif
    };
    EXPECT(count == 5);
    weights = arguments[3];
    other_weights = arguments[4];
    plug_in_driver();
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++) {
        if (strcmp(checks[i].name, arguments[1])) continue;
        checks[i].run(atol(arguments[2]));
        EXPECT(live_allocations == 0);
#ifdef TOY_GPU
        fputs(driver->violation, stderr);
        EXPECT(!*driver->violation && !driver->live_objects);
#endif
        return 0;
    }
    return 2;
}
#endif
