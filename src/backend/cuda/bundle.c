// One kernel for a bundle of maps: each member is a function, with a stretch of the grid. A member
// that needs a block of its own shape has its own kernel.
#include "backend/cuda/map_parts.h"

enum { MOST_SLOTS = 256 };

// Ends the kernel whose `count` members are printed, and which have these numbers of blocks.
static void print_dispatch(const tn_gpu *gpu, tn_kernel *bundle, const tn_dim *blocks, int count) {
    tn_printer *p = bundle->printer;
    tn_begin_map_kernel(&(tn_map_site){.gpu = gpu}, bundle, 1);
    tn_dim start = tn_size(p->ir, 0);
    for (int i = 0; i < count; i++) {
        tn_dim end = tn_add(start, blocks[i]);
        tn_line(p, "if (block < %s) return tn_member_%d(args, block - (tn_index)%s);",
                tn_symbolic_text(p, end), i, tn_symbolic_text(p, start));
        start = end;
    }
    tn_end_function(p);
    bundle->grid[0] = start;
}

void tn_cuda_bundle_candidates(const tn_gpu *gpu, const tn_step *step, tn_candidates *candidates) {
    tn_ir *ir = step->outputs.items[0]->ir;
    tn_candidate candidate = {.label = tn_format(ir->arena, "bundle of %d", step->members.count)};
    tn_map_site site = {gpu, .bundle = tn_printer_create(ir, TN_DIALECT_CUDA, step->wide)};
    tn_kernel bundle = {"bundle", site.bundle, .threads = TN_BUNDLE_THREADS,
                        .block_cycles = tn_size(ir, 0)};
    tn_dim *blocks = TN_NEW(ir->arena, tn_dim, step->members.count);
    for (int i = 0; i < step->members.count; i++) {
        tn_kernel alone = tn_cuda_map_kernel(gpu, step->members.items[i]);
        if (!alone.can_share ||
            site.bundle->signature.count + alone.printer->signature.count > MOST_SLOTS) {
            TN_PUSH(ir->arena, candidate.kernels, alone);
            continue;
        }
        tn_kernel member = tn_map_kernel_at(&site, step->members.items[i]);
        blocks[site.member++] = member.grid[0];
        if (member.block_cycles)
            bundle.block_cycles = tn_max(bundle.block_cycles, member.block_cycles);
    }
    if (site.member) {
        print_dispatch(gpu, &bundle, blocks, site.member);
        TN_PUSH(ir->arena, candidate.kernels, bundle);
    }
    TN_PUSH(ir->arena, *candidates, candidate);
}
