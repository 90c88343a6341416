#pragma once

#include "debug/rewrite/editor.h"

// Raises the network's opset to `opset`, which is at most 21, if it is lower. Functions must have
// been inlined, and facts found. Raises if a node has no such later form.
void tn_upgrade_opset(tn_editor *e, int opset);
