#include "stand_ins.h"

#include <math.h>

#include "backend/cpu/module.h"
#include "backend/cuda/api/load.h"
#include "runtime/execute.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define WRAPPED(name) __typeof__(name) __real_##name, __wrap_##name

WRAPPED(tn_load_modules);
WRAPPED(tn_load_driver);
WRAPPED(tn_load_nvrtc);
WRAPPED(tn_execute_plan);
WRAPPED(tn_apply_arithmetic);
extern const tn_backend __real_tn_reference_backend;
tn_backend __wrap_tn_reference_backend;

void __wrap_tn_load_modules(tn_arena *arena, tn_device *device, const tn_isa *isa,
                            tn_module *modules, int count) {
    (void)arena, (void)device, (void)isa, (void)modules, (void)count;
    tn_raise(TN_UNAVAILABLE, "there is no C compiler");
}

void __wrap_tn_load_driver(tn_driver_api *api) {
    (void)api;
    tn_raise(TN_UNAVAILABLE, "there is no driver");
}

void __wrap_tn_load_nvrtc(tn_nvrtc_api *api, int major) {
    (void)api, (void)major;
    tn_raise(TN_UNAVAILABLE, "there is no NVRTC");
}

static double allowance; // in operations on elements
static bool launching;

void renew_allowance(void) {
    allowance = 5e3;
}

static void spend(double amount) {
    allowance -= amount;
    if (allowance >= 0) return;
    launching = false;
    tn_raise(TN_CANCELLED, "the allowance is spent");
}

static double at_least_one(tn_dim size, const tn_frame *frame) {
    return size ? fmax((double)tn_evaluate_size(size, frame->symbols), 1) : 1;
}

static void launch(tn_queue *queue, const tn_step *step, const tn_frame *frame) {
    double elements = at_least_one(step->depth, frame);
    for (int k = 0; k < step->domain.rank; k++) elements *= at_least_one(step->domain.at[k], frame);
    spend(elements);
    launching = true;
    __real_tn_reference_backend.launch(queue, step, frame);
    launching = false;
}

__attribute__((constructor)) static void wrap_reference(void) {
    __wrap_tn_reference_backend = __real_tn_reference_backend;
    __wrap_tn_reference_backend.launch = launch;
}

void __wrap_tn_execute_plan(tn_execution *e, const tn_plan *plan) {
    spend(100);
    __real_tn_execute_plan(e, plan);
}

// Each term of a reduce comes through here.
tn_scalar __wrap_tn_apply_arithmetic(tn_op op, tn_type type, tn_scalar a, tn_scalar b) {
    if (launching) spend(1);
    return __real_tn_apply_arithmetic(op, type, a, b);
}
// NOLINTEND(bugprone-reserved-identifier)
