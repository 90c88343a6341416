// Protobuf's wire format, read from any bytes and written in two passes.
#pragma once

#include "base/file.h"

typedef enum tn_wire_type {
    TN_WIRE_VARINT = 0,
    TN_WIRE_FIXED64 = 1,
    TN_WIRE_BYTES = 2,
    TN_WIRE_FIXED32 = 5,
} tn_wire_type;

typedef struct tn_field {
    int number;
    tn_wire_type type;
    uint64_t value; // a number's bits, or the length that a run of bytes claims
    tn_bytes bytes; // the value as it is spelt, without tag or length
} tn_field;

typedef enum tn_wire_result { TN_WIRE_OK, TN_WIRE_CUT_SHORT, TN_WIRE_MALFORMED } tn_wire_result;

// Takes the first field off `message`, without touching the contents of a run of bytes.
tn_wire_result tn_try_field(tn_bytes *message, tn_field *field);

// The same; false at the end. This and the readers below raise TN_INVALID_MODEL on damage.
bool tn_next_field(tn_bytes *message, tn_field *field);

int64_t tn_field_integer(const tn_field *field);
tn_bytes tn_field_bytes(const tn_field *field);
// A terminated copy. A name may hold no zero byte.
const char *tn_field_name(tn_arena *arena, const tn_field *field);
tn_string tn_field_string(tn_arena *arena, const tn_field *field);

// One piece of a repeated number, packed or not, as a run of values of `type`.
tn_bytes tn_field_run(const tn_field *field, tn_wire_type type);
uint64_t tn_take_varint(tn_bytes *run);

// The same calls are made twice: first to measure each message, then to emit.
typedef struct tn_wire_writer {
    tn_arena *arena;
    size_t position;
    bool emitting;
    tn_output_file *file; // if NULL, the bytes go to `memory`
    uint8_t *memory;
    TN_VECTOR(size_t) lengths; // of the messages, in the order that they open
    int opened;
} tn_wire_writer;

// Ends the measuring pass. Without a file, the bytes are gathered in `arena`.
void tn_start_emitting(tn_wire_writer *writer, tn_output_file *file, tn_arena *arena);

void tn_put_raw(tn_wire_writer *writer, const void *data, size_t size);
void tn_put_integer(tn_wire_writer *writer, int number, int64_t value);
void tn_put_float(tn_wire_writer *writer, int number, float value);
void tn_put_bytes(tn_wire_writer *writer, int number, const void *data, size_t size);
void tn_put_name(tn_wire_writer *writer, int number, const char *name);

// Whatever is put between these two is the value of field `number`.
int tn_open_message(tn_wire_writer *writer, int number);
void tn_close_message(tn_wire_writer *writer, int opened);
