// Characters in UTF-8, whatever the process's locale.
#pragma once

#include <locale.h>

#include "base/text.h"

// The C locale, with Unicode's cases where the system has C.UTF-8. It is never freed.
locale_t tn_plain_locale(void);

// A byte that starts no valid character reads as this plus the byte, and is written back as itself.
enum { TN_STRAY_BYTE = 0x110000 };

// Takes the first character off a string, which must not be empty.
int32_t tn_take_character(tn_string *rest);
void tn_append_character(tn_text *text, int32_t character);

int32_t tn_change_case(int32_t character, bool upper);
