// A model, opened as the command line asks.
#pragma once

#include "arguments.h"

// A zeroed model is closed. Close one even if opening it failed.
typedef struct model {
    tn_network *network; // NULL if it came from an engine file
    tn_engine *engine;
    tn_context *context;
    double build_seconds; // reading the file included
} model;

tn_runtime_options runtime_options(const arguments *given);
tn_build_options build_options(const arguments *given);

// Reads an ONNX file's network, and leaves an engine file for open_engine.
bool open_network(const char *path, model *opened);

// Builds an engine from an ONNX file, or loads an engine file.
bool open_engine(const arguments *given, const char *path, model *opened);

// Opens the engine, and creates a context for it.
bool open_context(const arguments *given, const char *path, model *opened);

void close_model(model *opened);

// Fails if writing `path` would replace the model `source` or its external data.
bool check_spares_model(pool *memory, const char *source, const char *path);

// Fails if `path` cannot be written, or is part of the model or one of the inputs. NULL passes.
bool check_output_path(const arguments *given, const char *path);

// An engine's inputs or its outputs.
typedef struct port_list {
    const tn_port **items;
    int count;
} port_list;

port_list input_ports(pool *memory, const tn_engine *engine);
port_list output_ports(pool *memory, const tn_engine *engine);

// The index of the port with this name, or -1.
int find_port(port_list ports, const char *name);

bool holds_sequence(const tn_port *port);
bool is_optional(const tn_port *port);
