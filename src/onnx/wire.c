#include "onnx/wire.h"

#include <string.h>

enum { LONGEST_VARINT = 10 };

static void skip(tn_bytes *bytes, size_t size) {
    bytes->data += size;
    bytes->size -= size;
}

static tn_wire_result try_varint(tn_bytes *bytes, uint64_t *value) {
    uint64_t sum = 0;
    for (size_t i = 0; i < LONGEST_VARINT; i++) {
        if (i == bytes->size) return TN_WIRE_CUT_SHORT;
        sum |= (uint64_t)(bytes->data[i] & 0x7f) << (7 * i);
        if (bytes->data[i] < 0x80) {
            skip(bytes, i + 1);
            *value = sum;
            return TN_WIRE_OK;
        }
    }
    return TN_WIRE_MALFORMED;
}

tn_wire_result tn_try_field(tn_bytes *message, tn_field *field) {
    *field = (tn_field){0};
    uint64_t tag;
    tn_wire_result result = try_varint(message, &tag);
    if (result != TN_WIRE_OK) return result;
    if (tag >> 3 == 0 || tag > UINT32_MAX) return TN_WIRE_MALFORMED;
    field->number = (int)(tag >> 3);
    field->type = (tn_wire_type)(tag & 7);

    const uint8_t *start = message->data;
    uint64_t size;
    switch (field->type) {
    case TN_WIRE_VARINT:
        result = try_varint(message, &field->value);
        field->bytes = (tn_bytes){start, (size_t)(message->data - start)};
        return result;
    case TN_WIRE_BYTES:
        result = try_varint(message, &field->value);
        if (result != TN_WIRE_OK) return result;
        size = field->value;
        break;
    case TN_WIRE_FIXED64: size = 8; break;
    case TN_WIRE_FIXED32: size = 4; break;
    default: return TN_WIRE_MALFORMED;
    }
    if (size > message->size) return TN_WIRE_CUT_SHORT;
    field->bytes = (tn_bytes){message->data, size};
    if (field->type != TN_WIRE_BYTES) memcpy(&field->value, message->data, size);
    skip(message, size);
    return TN_WIRE_OK;
}

static _Noreturn void damaged(const char *how) {
    tn_raise(TN_INVALID_MODEL, "the data is damaged: %s", how);
}

bool tn_next_field(tn_bytes *message, tn_field *field) {
    if (message->size == 0) return false;
    tn_wire_result result = tn_try_field(message, field);
    if (result == TN_WIRE_CUT_SHORT) damaged("a protobuf field runs past the end of its message");
    if (result == TN_WIRE_MALFORMED) damaged("a protobuf field is malformed");
    return true;
}

static void expect(const tn_field *field, tn_wire_type type) {
    if (field->type != type) damaged("a protobuf field has the wrong type");
}

int64_t tn_field_integer(const tn_field *field) {
    expect(field, TN_WIRE_VARINT);
    return (int64_t)field->value;
}

tn_bytes tn_field_bytes(const tn_field *field) {
    expect(field, TN_WIRE_BYTES);
    return field->bytes;
}

tn_string tn_field_string(tn_arena *arena, const tn_field *field) {
    tn_bytes bytes = tn_field_bytes(field);
    char *copy = TN_NEW(arena, char, bytes.size + 1);
    memcpy(copy, bytes.data, bytes.size);
    return (tn_string){copy, bytes.size};
}

const char *tn_field_name(tn_arena *arena, const tn_field *field) {
    tn_string name = tn_field_string(arena, field);
    if (strlen(name.bytes) != name.length) damaged("a name holds a zero byte");
    return name.bytes;
}

tn_bytes tn_field_run(const tn_field *field, tn_wire_type type) {
    if (field->type != TN_WIRE_BYTES) expect(field, type);
    if (type != TN_WIRE_VARINT && field->bytes.size % (type == TN_WIRE_FIXED32 ? 4 : 8))
        damaged("a list of numbers ends inside one");
    return field->bytes;
}

uint64_t tn_take_varint(tn_bytes *run) {
    uint64_t value;
    if (try_varint(run, &value) != TN_WIRE_OK) damaged("a list of numbers is malformed");
    return value;
}

void tn_start_emitting(tn_wire_writer *writer, tn_output_file *file, tn_arena *arena) {
    if (!file) writer->memory = TN_NEW(arena, uint8_t, writer->position);
    writer->file = file;
    writer->emitting = true;
    writer->position = 0;
}

void tn_put_raw(tn_wire_writer *writer, const void *data, size_t size) {
    if (writer->file)
        tn_write_file(writer->file, data, size);
    else if (writer->emitting && size)
        memcpy(writer->memory + writer->position, data, size);
    writer->position += size;
}

static void put_varint(tn_wire_writer *writer, uint64_t value) {
    uint8_t bytes[LONGEST_VARINT];
    size_t size = 0;
    for (; value >= 0x80; value >>= 7) bytes[size++] = (uint8_t)(value | 0x80);
    bytes[size++] = (uint8_t)value;
    tn_put_raw(writer, bytes, size);
}

static void put_tag(tn_wire_writer *writer, int number, tn_wire_type type) {
    put_varint(writer, (uint64_t)number << 3 | type);
}

void tn_put_integer(tn_wire_writer *writer, int number, int64_t value) {
    put_tag(writer, number, TN_WIRE_VARINT);
    put_varint(writer, (uint64_t)value);
}

void tn_put_float(tn_wire_writer *writer, int number, float value) {
    put_tag(writer, number, TN_WIRE_FIXED32);
    tn_put_raw(writer, &value, sizeof(value));
}

void tn_put_bytes(tn_wire_writer *writer, int number, const void *data, size_t size) {
    put_tag(writer, number, TN_WIRE_BYTES);
    put_varint(writer, size);
    tn_put_raw(writer, data, size);
}

void tn_put_name(tn_wire_writer *writer, int number, const char *name) {
    tn_put_bytes(writer, number, name, strlen(name));
}

// While a message is being measured, its slot holds where it started.
int tn_open_message(tn_wire_writer *writer, int number) {
    put_tag(writer, number, TN_WIRE_BYTES);
    if (writer->emitting) {
        put_varint(writer, writer->lengths.items[writer->opened]);
        return writer->opened++;
    }
    TN_PUSH(writer->arena, writer->lengths, writer->position);
    return writer->lengths.count - 1;
}

void tn_close_message(tn_wire_writer *writer, int opened) {
    if (writer->emitting) return;
    size_t *length = &writer->lengths.items[opened];
    *length = writer->position - *length;
    put_varint(writer, *length);
}
