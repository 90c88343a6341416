#include "schedule/steps.h"

tn_program *tn_schedule(tn_ir *ir, const tn_target *target) {
    tn_program *program = TN_NEW(ir->arena, tn_program, 1);
    program->ir = ir;
    tn_make_steps(program, tn_decide_fusion(ir, target));
    tn_find_byproducts(program, target);
    tn_choose_index_widths(program, target);
    tn_bundle_maps(program, target);
    tn_plan_memory(program);
    tn_choose_lanes(program, target);
    tn_stack_slots(program);
    tn_plan_overwriting(program);
    tn_check_folding(program);
    return program;
}
