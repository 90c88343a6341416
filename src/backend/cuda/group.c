#include "backend/cuda/group.h"

#include <string.h>

bool tn_is_stored_choice(const tn_cuda_device *device, tn_hash key, const char *name) {
    tn_bytes stored = tn_store_get(device->base.store, TN_BLOB_TUNING, key);
    return stored.data && strlen(name) == stored.size &&
           memcmp(name, stored.data, stored.size) == 0;
}

void tn_store_choice(const tn_cuda_device *device, tn_hash key, const char *name) {
    tn_store_put(device->base.store,
                 (tn_blob){TN_BLOB_TUNING, key, {(const uint8_t *)name, strlen(name)}});
}

static tn_hash key_at(const tn_group *group, int size) {
    double volume = tn_step_volume(group->menus.items[0]->step, group->sizes.symbols[size]);
    return tn_hash_bytes(group->key, &volume, sizeof(volume));
}

bool tn_recall_choices(const tn_cuda_device *device, tn_group *group) {
    const tn_routines *routines = &group->menus.items[0]->routines;
    for (int size = 0; size < group->sizes.count; size++) {
        tn_hash key = key_at(group, size);
        int i = 0;
        while (i < routines->count &&
               !tn_is_stored_choice(device, key, routines->items[i]->candidate.label))
            i++;
        if (i == routines->count) return false;
        group->choices[size] = i;
    }
    return true;
}

bool tn_store_choices(const tn_cuda_device *device, const tn_group *group) {
    const tn_routines *routines = &group->menus.items[0]->routines;
    if (!group->milliseconds[0]) return false;
    // What won for want of a compiler must not outlast that want.
    for (int i = 0; i < routines->count; i++)
        if (routines->items[i]->failure == TN_UNAVAILABLE) return false;
    for (int size = 0; size < group->sizes.count; size++)
        if (group->choices[size] < routines->count)
            tn_store_choice(device, key_at(group, size),
                            routines->items[group->choices[size]]->candidate.label);
    return true;
}
