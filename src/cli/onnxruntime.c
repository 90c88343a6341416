#include "onnxruntime.h"

#include "outputs.h"
#include "processes.h"
#include "report.h"

#include <stdlib.h>

enum { NOT_INSTALLED = 3 }; // the script's exit status

// It needs no onnx package: protobuf merges a second graph into the first, so appending one that
// has only outputs exposes every tensor.
static const char script[] =
    "import mmap, os, sys, zipfile\n"
    "os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')\n"
    "try:\n"
    "    import numpy, onnxruntime\n"
    "except ImportError:\n"
    "    sys.exit(3)\n"
    "sys.tracebacklimit = 0\n"
    "model, inputs, outputs = sys.argv[1:]\n"
    "def varint(data, at):\n"
    "    value = shift = 0\n"
    "    while data[at] & 128:\n"
    "        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1\n"
    "    return value | data[at] << shift, at + 1\n"
    "def fields(data, wanted):\n"
    "    at = 0\n"
    "    while at < len(data):\n"
    "        key, at = varint(data, at)\n"
    "        size, at = varint(data, at)\n"
    "        if key == wanted << 3 | 2:\n"
    "            yield data[at:at + size]\n"
    "        at += size if key & 7 == 2 else 0\n"
    "def field(number, data):\n"
    "    head, size = [number << 3 | 2], len(data)\n"
    "    while size > 127:\n"
    "        head, size = head + [size & 127 | 128], size >> 7\n"
    "    return bytes(head + [size]) + data\n"
    "with open(model, 'r+b') as file:\n"
    "    graph = next(fields(memoryview(mmap.mmap(file.fileno(), 0)), 7))\n"
    "    listed = {bytes(name) for port in fields(graph, 12) for name in fields(port, 1)}\n"
    "    names = [bytes(name) for node in fields(graph, 1) for name in fields(node, 2)]\n"
    "    ports = [field(12, field(1, name)) for name in names if name and name not in listed]\n"
    "    file.seek(0, 2)\n"
    "    file.write(field(7, b''.join(ports)))\n"
    "options = onnxruntime.SessionOptions()\n"
    "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL\n"
    "options.enable_cpu_mem_arena = False\n"
    "options.log_severity_level = 4\n"
    "session = onnxruntime.InferenceSession(model, options, ['CPUExecutionProvider'])\n"
    "given, feed = numpy.load(inputs), {}\n"
    "for port in session.get_inputs():\n"
    "    keys = [key for key in given if key.rpartition('/')[0] == port.name]\n"
    "    if 'seq(' in port.type:\n"
    "        feed[port.name] = [given[key] for key in keys]\n"
    "    elif port.type.startswith('map('):\n"
    "        entries = [given[port.name + part].tolist() for part in ('.keys', '.values')]\n"
    "        feed[port.name] = dict(zip(*entries))\n"
    "    elif port.name in given:\n"
    "        feed[port.name] = given[port.name]\n"
    "odd = 'bfloat', 'float8', 'float4', 'int4', 'int2', 'map('\n"
    "names = [p.name for p in session.get_outputs() if not any(word in p.type for word in odd)]\n"
    "values = dict(zip(names, session.run(names, feed)))\n"
    "with zipfile.ZipFile(outputs, 'w') as archive:\n"
    "    for name in list(values):\n"
    "        value = values.pop(name)\n"
    "        parts = {name: value} if value is not None else {}\n"
    "        if isinstance(value, list):\n"
    "            parts = {f'{name}/{i}': part for i, part in enumerate(value)}\n"
    "        for key, part in parts.items():\n"
    "            with archive.open(key + '.npy', 'w', force_zip64=True) as member:\n"
    "                numpy.save(member, part.astype(str) if part.dtype == object else part)\n";

bool ask_onnxruntime(pool *memory, const model *opened, const char *folder, const char **path) {
    const char *copy = pool_format(memory, "%s/model.onnx", folder);
    const char *inputs = pool_format(memory, "%s/inputs.npz", folder);
    *path = pool_format(memory, "%s/tensors.npz", folder);
    tn_network *network = tn_engine_network(opened->engine);
    bool saved = succeeded(tn_network_save(network, copy));
    tn_network_destroy(network);
    if (!saved || !save_inputs(memory, opened, inputs)) return false;

    const char *python = getenv("TENON_PYTHON");
    if (!python || !*python) python = "python3";
    int status;
    if (!run_program((const char *[]){python, "-c", script, copy, inputs, *path, NULL}, true,
                     &status))
        return fail_more("ONNX Runtime is reached through Python; TENON_PYTHON names another");
    if (status == NOT_INSTALLED) {
        record_failure("%s cannot import onnxruntime", python);
        return fail_more("pip install onnxruntime, or set TENON_PYTHON to a Python that has it");
    }
    return !status || fail("ONNX Runtime could not run the model");
}
