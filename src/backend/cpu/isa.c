#include "backend/cpu/isa.h"

#include <stdlib.h>
#include <string.h>

extern const tn_isa tn_isa_avx512, tn_isa_avx2, tn_isa_neon, tn_isa_portable;

const tn_isa *const tn_isas[] = {
#if defined(__x86_64__)
    &tn_isa_avx512,
    &tn_isa_avx2,
#elif defined(__aarch64__)
    &tn_isa_neon,
#endif
    &tn_isa_portable,
    NULL,
};

extern const tn_code_set tn_codes_avx512_vnni, tn_codes_avx512, tn_codes_avx2_vnni, tn_codes_avx2,
    tn_codes_neon;

const tn_code_set *const tn_code_sets[] = {
#if defined(TN_HAS_AVX_VNNI)
    &tn_codes_avx2_vnni,
#endif
#if defined(__x86_64__)
    &tn_codes_avx512_vnni,
    &tn_codes_avx512,
    &tn_codes_avx2,
#elif defined(TN_HAS_NEON_DOT)
    &tn_codes_neon,
#endif
    NULL,
};

const tn_code_set *tn_choose_code_set(const tn_isa *isa) {
    for (const tn_code_set *const *set = tn_code_sets; *set; set++)
        if (strcmp((*set)->isa, isa->name) == 0 && (*set)->present()) return *set;
    return NULL;
}

const tn_matrix_unit *tn_choose_matrix_unit(const tn_isa *isa) {
    const char *wanted = getenv("TENON_CPU_AMX");
    bool is_refused = wanted && strcmp(wanted, "0") == 0;
    return strcmp(isa->name, "avx512") == 0 && !is_refused ? tn_open_amx() : NULL;
}

const tn_isa *tn_choose_isa(void) {
    const char *wanted = getenv("TENON_CPU_ISA");
    for (const tn_isa *const *isa = tn_isas; *isa; isa++) {
        bool allowed = !wanted || !*wanted || strcmp(wanted, (*isa)->name) == 0;
        if (allowed && (*isa)->present()) return *isa;
    }
    tn_error(TN_INVALID_ARGUMENT, "TENON_CPU_ISA is '%s', which this processor lacks", wanted);
    for (const tn_isa *const *isa = tn_isas; *isa; isa++)
        if ((*isa)->present()) tn_error_note("it has '%s'", (*isa)->name);
    tn_reraise(TN_INVALID_ARGUMENT);
}
