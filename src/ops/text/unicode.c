#include "ops/text/unicode.h"

#include <pthread.h>
#include <wctype.h>

static locale_t plain;

static void open_locale(void) {
    plain = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!plain) plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

locale_t tn_plain_locale(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_locale);
    if (!plain) tn_raise(TN_OUT_OF_MEMORY, "out of host memory");
    return plain;
}

static int encoded_length(int32_t character) {
    return character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
}

int32_t tn_take_character(tn_string *rest) {
    const uint8_t *bytes = (const uint8_t *)rest->bytes;
    int length = bytes[0] < 0x80 ? 1 : __builtin_clz(~((unsigned)bytes[0] << 24));
    bool valid = length <= 4 && (size_t)length <= rest->length;
    int32_t character = length == 1 ? bytes[0] : bytes[0] & 0x7f >> length;
    for (int i = 1; valid && i < length; i++) {
        valid = bytes[i] >> 6 == 2;
        character = character << 6 | (bytes[i] & 0x3f);
    }
    if (!valid || character >= TN_STRAY_BYTE || encoded_length(character) != length) {
        character = TN_STRAY_BYTE + bytes[0];
        length = 1;
    }
    rest->bytes += length;
    rest->length -= (size_t)length;
    return character;
}

void tn_append_character(tn_text *text, int32_t character) {
    int length = character >= TN_STRAY_BYTE ? 1 : encoded_length(character);
    uint8_t bytes[4];
    for (int i = length - 1; i > 0; i--, character >>= 6) bytes[i] = 0x80 | (character & 0x3f);
    bytes[0] = (uint8_t)(length == 1 ? character : character | 0xff00 >> length);
    tn_append(text, bytes, (size_t)length);
}

int32_t tn_change_case(int32_t character, bool upper) {
    locale_t locale = tn_plain_locale();
    return (int32_t)(upper ? towupper_l((wint_t)character, locale)
                           : towlower_l((wint_t)character, locale));
}
