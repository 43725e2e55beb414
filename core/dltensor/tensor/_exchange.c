/* DLPack export and import in C, the C exchange API, and the buffer protocol for Python 3.11.
 *
 * Only tensors that need no copy and no decision are handled here. For any other, a function
 * returns None, and dlpack_export.py or dlpack_import.py decides. The GIL guards all state.
 */
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The structs of dlpack.h. model/dlpack.py has the same, and the same version. */

enum { MAJOR = 1, MINOR = 4, CPU = 1, READ_ONLY = 1, MAX_RANK = 64 };

typedef struct { uint32_t major, minor; } Version;

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct Legacy {
    Tensor tensor;
    void *context;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    Version version;
    void *context;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    Tensor tensor;
} Versioned;

typedef void (*SetError)(void *context, const char *kind, const char *message);

typedef struct {
    Version version;
    void *previous;
    int (*allocate)(Tensor *prototype, Versioned **out, void *context, SetError set_error);
    int (*from_object)(void *object, Versioned **out);
    int (*to_object)(Versioned *managed, void **out);
    int (*describe_object)(void *object, Tensor *out);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} ExchangeApi;

static const char LEGACY[] = "dltensor", USED_LEGACY[] = "used_dltensor";
static const char VERSIONED[] = "dltensor_versioned", USED_VERSIONED[] = "used_dltensor_versioned";
static const char API[] = "dlpack_exchange_api";

static PyTypeObject *description_type;
static PyObject *taken_name, *export_name;
/* From `configure`. `known_bits` has, for each type code, its whole-byte widths or-ed together. */
static PyTypeObject *tensor_type;
static PyObject *import_capsule, *allocate_like;
static uint8_t known_bits[256];

/* A Description is a DLTensor that never changes, and whatever keeps its memory alive. */

typedef struct {
    PyObject_VAR_HEAD
    Tensor tensor;
    uint64_t flags;
    PyObject *owner;      /* of our own memory */
    Versioned *versioned; /* or the producer's struct */
    Legacy *legacy;
    int64_t dims[1];      /* the shape, then the strides */
} Description;

/* The shape is copied, since torch's points into a tensor that can be reshaped in place. */
static Description *new_description(const Tensor *tensor, uint64_t flags) {
    int32_t rank = tensor->ndim;
    Description *self = (Description *)PyType_GenericAlloc(description_type, 2 * rank);
    if (!self) return NULL;
    self->tensor = *tensor;
    self->flags = flags;
    self->tensor.shape = self->dims;
    self->tensor.strides = self->dims + rank;
    uint64_t compact = 1;
    for (int32_t axis = rank - 1; axis >= 0; axis--) {
        self->dims[axis] = tensor->shape[axis];
        self->dims[rank + axis] = tensor->strides ? tensor->strides[axis] : (int64_t)compact;
        compact *= (uint64_t)tensor->shape[axis];
    }
    return self;
}

/* A deleter may run Python code, which must not find an exception pending. At exit the producer
 * may be half torn down, and the system frees the memory anyway. */
static void call_deleter(Versioned *versioned, Legacy *legacy) {
    if (!(versioned || legacy) || !Py_IsInitialized()) return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (versioned && versioned->deleter) versioned->deleter(versioned);
    if (legacy && legacy->deleter) legacy->deleter(legacy);
    PyErr_Restore(type, value, traceback);
}

static void description_dealloc(Description *self) {
    call_deleter(self->versioned, self->legacy);
    Py_XDECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(description_type);
}

/* An Export is the struct that one consumer gets.
 *
 * torch, on some errors, calls the deleter and also leaves the capsule unused, so the capsule's
 * destructor may meet a struct that is already released. Others remove the destructor, so the
 * struct cannot wait for it. Structs are therefore reused and never freed, and a capsule knows
 * its own by a serial number. */

typedef struct Export {
    union { Versioned versioned; Legacy legacy; } managed;
    PyObject *description; /* NULL once released */
    uintptr_t serial;
    struct Export *next_idle;
} Export;

static Export *idle_exports;
static uintptr_t last_serial;

static void release(Export *export) {
    PyObject *description = export->description;
    if (!description) return;
    export->description = NULL;
    export->next_idle = idle_exports;
    idle_exports = export;
    Py_DECREF(description);
}

/* A consumer may call this from any thread, without the GIL, or after Python has gone. */
static void delete_export(void *export) {
    if (!Py_IsInitialized()) return;
    PyGILState_STATE state = PyGILState_Ensure();
    release(export);
    PyGILState_Release(state);
}

static void delete_versioned(Versioned *managed) { delete_export(managed); }
static void delete_legacy(Legacy *managed) { delete_export(managed); }

static Export *new_export(Description *description, int is_versioned) {
    Export *export = idle_exports;
    if (export) idle_exports = export->next_idle;
    else if (!(export = malloc(sizeof *export))) return (Export *)PyErr_NoMemory();
    export->description = Py_NewRef((PyObject *)description);
    export->serial = ++last_serial;
    if (is_versioned)
        export->managed.versioned = (Versioned){
            {MAJOR, MINOR}, export, delete_versioned, description->flags, description->tensor};
    else
        export->managed.legacy = (Legacy){description->tensor, export, delete_legacy};
    return export;
}

static void destroy_our_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (!name || (strcmp(name, VERSIONED) && strcmp(name, LEGACY))) return;
    Export *export = PyCapsule_GetPointer(capsule, name);
    if (export->serial == (uintptr_t)PyCapsule_GetContext(capsule)) release(export);
}

static PyObject *description_capsule(Description *self, PyObject *max_version) {
    long major = 0;
    if (max_version != Py_None) {
        if (!PyTuple_Check(max_version) || PyTuple_Size(max_version) != 2) Py_RETURN_NONE;
        major = PyLong_AsLong(PyTuple_GetItem(max_version, 0));
        if (major == -1 && PyErr_Occurred()) return NULL;
    }
    if (major < 1 && self->flags & READ_ONLY) Py_RETURN_NONE;
    Export *export = new_export(self, major >= 1);
    if (!export) return NULL;
    PyObject *capsule = PyCapsule_New(export, major >= 1 ? VERSIONED : LEGACY, destroy_our_capsule);
    if (capsule) PyCapsule_SetContext(capsule, (void *)export->serial);
    else release(export);
    return capsule;
}

static PyObject *description_fields(Description *self, PyObject *unused) {
    return Py_BuildValue("NK", PyLong_FromVoidPtr(&self->tensor), (unsigned long long)self->flags);
}

static PyObject *describe(PyObject *module, PyObject *args) {
    PyObject *address, *owner;
    unsigned long long flags;
    if (!PyArg_ParseTuple(args, "OKO", &address, &flags, &owner)) return NULL;
    const Tensor *tensor = PyLong_AsVoidPtr(address);
    if (!tensor) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "a NULL address");
    Description *self = new_description(tensor, flags);
    if (self) self->owner = Py_NewRef(owner);
    return (PyObject *)self;
}

/* Import. */

/* Whether it has values, on the CPU, that can be used and exported again just as they are. */
static int is_plain(const Tensor *tensor) {
    if (tensor->device_type != CPU || !tensor->data || tensor->lanes != 1) return 0;
    if (tensor->bits & (tensor->bits - 1) || !(known_bits[tensor->code] & tensor->bits)) return 0;
    if (tensor->ndim < 0 || tensor->ndim > MAX_RANK || (tensor->ndim && !tensor->shape)) return 0;
    double size = 1;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] <= 0 || (tensor->strides && tensor->strides[axis] < 0)) return 0;
        size *= (double)tensor->shape[axis];
    }
    return size < 1e17; /* below the limit on values in model/limits.py */
}

static PyObject *take(PyObject *module, PyObject *capsule) {
    Versioned *versioned = NULL;
    Legacy *legacy = NULL;
    if (PyCapsule_IsValid(capsule, VERSIONED)) versioned = PyCapsule_GetPointer(capsule, VERSIONED);
    else if (PyCapsule_IsValid(capsule, LEGACY)) legacy = PyCapsule_GetPointer(capsule, LEGACY);
    else Py_RETURN_NONE;
    if (versioned && versioned->version.major != MAJOR) Py_RETURN_NONE;
    const Tensor *tensor = versioned ? &versioned->tensor : &legacy->tensor;
    if (!is_plain(tensor)) Py_RETURN_NONE;

    Description *taken = new_description(tensor, versioned ? versioned->flags & READ_ONLY : 0);
    if (!taken) return NULL;
    taken->tensor.data = (char *)tensor->data + tensor->byte_offset;
    taken->tensor.byte_offset = taken->tensor.device_id = 0;
    taken->versioned = versioned;
    taken->legacy = legacy;
    PyCapsule_SetName(capsule, versioned ? USED_VERSIONED : USED_LEGACY);
    PyObject *result = PyType_GenericAlloc(tensor_type, 0);
    if (result && PyObject_SetAttr(result, taken_name, (PyObject *)taken)) Py_CLEAR(result);
    Py_DECREF((PyObject *)taken);
    return result;
}

static void destroy_foreign_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, VERSIONED))
        call_deleter(PyCapsule_GetPointer(capsule, VERSIONED), NULL);
}

/* Put the struct in a capsule, which then owns it. */
static PyObject *wrap(Versioned *managed) {
    PyObject *capsule = PyCapsule_New(managed, VERSIONED, destroy_foreign_capsule);
    if (!capsule) call_deleter(managed, NULL);
    return capsule;
}

static PyObject *cpu_capsule(PyObject *module, PyObject *args) {
    PyObject *table, *source;
    if (!PyArg_ParseTuple(args, "OO", &table, &source)) return NULL;
    if (!PyCapsule_IsValid(table, API)) Py_RETURN_NONE;
    const ExchangeApi *api = PyCapsule_GetPointer(table, API);
    Versioned *managed = NULL;
    if (api->version.major != MAJOR || api->from_object(source, &managed) || !managed) {
        PyErr_Clear(); /* `__dlpack__` explains a refusal better */
        Py_RETURN_NONE;
    }
    if (managed->version.major == MAJOR && managed->tensor.device_type == CPU) return wrap(managed);
    call_deleter(managed, NULL); /* the table does not order the producer's stream before ours */
    Py_RETURN_NONE;
}

/* Our side of the C exchange API. */

static int api_from_object(void *object, Versioned **out) {
    PyObject *capsule = PyObject_CallMethodObjArgs(object, export_name, NULL);
    *out = capsule ? PyCapsule_GetPointer(capsule, VERSIONED) : NULL;
    if (*out) PyCapsule_SetName(capsule, USED_VERSIONED);
    Py_XDECREF(capsule);
    return *out ? 0 : -1;
}

static int api_to_object(Versioned *managed, void **out) {
    PyObject *capsule = wrap(managed);
    *out = capsule ? PyObject_CallFunctionObjArgs(import_capsule, capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    return *out ? 0 : -1;
}

/* Unlike the others, this is called without the GIL, and reports errors through a callback. */
static int api_allocate(Tensor *prototype, Versioned **out, void *context, SetError set_error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *made = PyObject_CallFunction(allocate_like, "N", PyLong_FromVoidPtr(prototype));
    int status = made ? api_from_object(made, out) : -1;
    Py_XDECREF(made);
    if (status) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyObject *text = PyObject_Str(value);
        const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
        PyErr_Clear();
        set_error(context, "RuntimeError", message ? message : "cannot allocate the tensor");
        Py_XDECREF(text);
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
    PyGILState_Release(state);
    return status;
}

/* Our copies have ended when they return, and wait for the default stream, which NULL stands for. */
static int api_current_stream(int32_t device_type, int32_t device_id, void **out) {
    *out = NULL;
    return 0;
}

/* The optional `describe_object` is left out: a bare DLTensor cannot say that it is read-only. */
static ExchangeApi our_api = {
    {MAJOR, MINOR}, NULL, api_allocate, api_from_object, api_to_object, NULL, api_current_stream};

static PyObject *configure(PyObject *module, PyObject *args) {
    PyObject *type, *importer, *allocator, *bits;
    if (!PyArg_ParseTuple(args, "O!OOS", &PyType_Type, &type, &importer, &allocator, &bits))
        return NULL;
    if (PyBytes_Size(bits) != sizeof known_bits)
        return PyErr_Format(PyExc_ValueError, "one byte is needed for each of 256 type codes");
    tensor_type = (PyTypeObject *)Py_NewRef(type);
    import_capsule = Py_NewRef(importer);
    allocate_like = Py_NewRef(allocator);
    memcpy(known_bits, PyBytes_AsString(bits), sizeof known_bits);
    return PyCapsule_New(&our_api, API, NULL);
}

/* A base class that calls `__buffer__`, as Python itself does from 3.12. */

static int get_buffer(PyObject *self, Py_buffer *view, int flags) {
    view->obj = NULL;
    PyObject *memory = PyObject_CallMethod(self, "__buffer__", "i", flags);
    int status = memory ? PyObject_GetBuffer(memory, view, flags) : -1;
    Py_XDECREF(memory);
    return status;
}

static PyType_Slot buffer_slots[] = {{Py_bf_getbuffer, get_buffer}, {0, NULL}};
static PyType_Spec buffer_spec = {"dltensor.tensor._exchange.BufferBase", sizeof(PyObject), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, buffer_slots};

static PyMethodDef description_methods[] = {
    {"capsule", (PyCFunction)description_capsule, METH_O, NULL},
    {"fields", (PyCFunction)description_fields, METH_NOARGS, NULL},
    {NULL}};
static PyType_Slot description_slots[] = {
    {Py_tp_dealloc, description_dealloc}, {Py_tp_methods, description_methods}, {0, NULL}};
static PyType_Spec description_spec = {
    "dltensor.tensor._exchange.Description", sizeof(Description), sizeof(int64_t),
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, description_slots};

static PyMethodDef functions[] = {{"configure", configure, METH_VARARGS, NULL},
                                  {"cpu_capsule", cpu_capsule, METH_VARARGS, NULL},
                                  {"describe", describe, METH_VARARGS, NULL},
                                  {"take", take, METH_O, NULL},
                                  {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_exchange", NULL, -1, functions};

PyMODINIT_FUNC PyInit__exchange(void) {
    PyObject *module = PyModule_Create(&definition), *base = NULL;
    if (!module || !(taken_name = PyUnicode_InternFromString("_taken")) ||
        !(export_name = PyUnicode_InternFromString("_export_for_c")) ||
        !(description_type = (PyTypeObject *)PyType_FromSpec(&description_spec)) ||
        !(base = PyType_FromSpec(&buffer_spec)) ||
        PyModule_AddObjectRef(module, "Description", (PyObject *)description_type) ||
        PyModule_AddObjectRef(module, "BufferBase", base))
        Py_CLEAR(module);
    Py_XDECREF(base);
    return module;
}
