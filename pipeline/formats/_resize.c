/* Antialiased bicubic resize of interleaved 8-bit pixels into planes, with AVX2.
 *
 * It gets decoded pixels and a box, and parses nothing. resize.py is its only caller.
 *
 * The filter is Pillow's, and so is the order: across, rounded to 8 bits, then down. Vectors are
 * only good at blending whole lines, so a strip of 32 rows is transposed, blended as columns, and
 * transposed back, which also parts the channels. Its rows join a ring that is just deep enough to
 * blend down from. So all work stays in the cache, and each output byte is written once.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE_AVX2 static inline __attribute__((target("avx2"), always_inline))

enum {
    STRIP = 32, /* bytes in a vector, and so the rows that are worked on at once */
    TILE = 16,  /* bytes in half a vector, which is how far its shuffles reach */
    MOST_FRACTION_BITS = 22, /* with 8 for the pixel and 2 for overshoot and sign, 32 in all */
};

/* What each output pixel along one axis is blended from. */
typedef struct {
    Py_ssize_t start, length; /* the source pixels that count at all */
    Py_ssize_t size;          /* of the output */
    Py_ssize_t taps;          /* weights for each output pixel: an even number, padded with zeros */
    int fraction_bits;
    Py_ssize_t *first; /* [size], counted from `start` */
    int16_t *weights;  /* [size][taps] */
    uint8_t **lines;   /* [length + taps]: where each source column or row is kept */
} Axis;

typedef struct {
    const Py_buffer *source, *out; /* [height][width][channels], and [planes][height][width] */
    bool mirrors_x, mirrors_y;
    Axis x, y;
    Py_ssize_t channels, pixel_bytes;
    Py_ssize_t row_bytes; /* that are read of each source row */
    Py_ssize_t pitch;     /* the output's width, in whole vectors */
    uint8_t *columns;     /* [row_bytes][STRIP]: the strip, transposed */
    uint8_t *blended;     /* [channels][pitch][STRIP]: its output columns */
    uint8_t *ring;        /* [y.taps + STRIP][channels][pitch] */
} Job;

static Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t step) { return (n + step - 1) / step * step; }

static double bicubic(double distance) {
    double x = fabs(distance);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* For `size` pixels from the span between `low` and `high`, of a side that has `side` pixels. */
static bool plan(Axis *axis, Py_ssize_t side, double low, double high, Py_ssize_t size) {
    double step = (high - low) / size, stretch = step > 1 ? step : 1, largest = 0;
    Py_ssize_t reach = (Py_ssize_t)ceil(4 * stretch);
    Py_ssize_t taps = axis->taps = round_up(Py_MIN(reach, side), 2);
    axis->size = size;
    axis->first = PyMem_RawCalloc(size, sizeof *axis->first);
    axis->weights = PyMem_RawCalloc(size, taps * sizeof *axis->weights);
    double *exact = PyMem_RawCalloc(size, taps * sizeof *exact);
    if (!axis->first || !axis->weights || !exact) {
        PyMem_RawFree(exact);
        return false;
    }
    for (Py_ssize_t i = 0; i < size; i++) {
        double centre = low + (i + 0.5) * step, *weights = exact + i * taps, sum = 0;
        Py_ssize_t first = Py_MAX(0, (Py_ssize_t)(centre - 2 * stretch + 0.5));
        Py_ssize_t count = Py_MIN(taps, side - first);
        for (Py_ssize_t k = 0; k < count; k++)
            sum += weights[k] = bicubic((first + k + 0.5 - centre) * (1 / stretch));
        for (Py_ssize_t k = 0; k < count; k++) {
            weights[k] *= 1 / sum;
            largest = Py_MAX(largest, weights[k]);
        }
        if (i == 0)
            axis->start = first;
        axis->first[i] = first - axis->start;
        axis->length = axis->first[i] + count;
    }
    int bits = MOST_FRACTION_BITS;
    while (largest * (1 << bits) >= INT16_MAX - 1)
        bits--;
    axis->fraction_bits = bits;
    /* Rounding the running sum makes the weights add up to one, so a flat colour stays as it is. */
    for (Py_ssize_t i = 0; i < size; i++) {
        double sum = 0;
        for (Py_ssize_t k = i * taps, given = 0; k < (i + 1) * taps; k++) {
            sum += exact[k] * (1 << bits);
            given += axis->weights[k] = (int16_t)(_mm_cvtsd_si32(_mm_set_sd(sum)) - given);
        }
    }
    PyMem_RawFree(exact);
    axis->lines = PyMem_RawCalloc(axis->length + taps, sizeof *axis->lines);
    return axis->lines != NULL;
}

INLINE_AVX2 __m256i load(const uint8_t *from) { return _mm256_loadu_si256((const __m256i *)from); }
INLINE_AVX2 __m128i load_half(const uint8_t *from) { return _mm_loadu_si128((const __m128i *)from); }
INLINE_AVX2 void store(uint8_t *to, __m256i bytes) { _mm256_storeu_si256((__m256i *)to, bytes); }
INLINE_AVX2 void store_half(uint8_t *to, __m128i bytes) { _mm_storeu_si128((__m128i *)to, bytes); }

/* 32 bytes of the output's line `i`, from `offset` in each of the lines that it is made of. */
INLINE_AVX2 __m256i blend(const Axis *axis, Py_ssize_t i, Py_ssize_t offset) {
    uint8_t *const *lines = axis->lines + axis->first[i];
    const int16_t *weights = axis->weights + i * axis->taps;
    __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (axis->fraction_bits - 1));
    __m256i sums[4] = {half, half, half, half};
    for (Py_ssize_t k = 0; k < axis->taps; k += 2) {
        int32_t two_weights;
        memcpy(&two_weights, weights + k, sizeof two_weights);
        __m256i a = load(lines[k] + offset), b = load(lines[k + 1] + offset);
        __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
        __m256i pairs[4] = {
            _mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
            _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero),
        };
        __m256i factors = _mm256_set1_epi32(two_weights);
        for (int q = 0; q < 4; q++)
            sums[q] = _mm256_add_epi32(sums[q], _mm256_madd_epi16(pairs[q], factors));
    }
    for (int q = 0; q < 4; q++)
        sums[q] = _mm256_srav_epi32(sums[q], _mm256_set1_epi32(axis->fraction_bits));
    return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                               _mm256_packs_epi32(sums[2], sums[3]));
}

/* Each half of the vectors is a 16 x 16 tile. Four perfect shuffles transpose one. */
INLINE_AVX2 void transpose(__m256i tile[TILE]) {
    for (int round = 0; round < 4; round++) {
        __m256i next[TILE];
        for (int i = 0; i < TILE / 2; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(tile[i], tile[i + TILE / 2]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(tile[i], tile[i + TILE / 2]);
        }
        for (int i = 0; i < TILE; i++)
            tile[i] = next[i];
    }
}

/* Source rows from `top` on, into `columns`. The last row stands in for those beyond it. */
AVX2 static void read_strip(const Job *job, Py_ssize_t top) {
    const uint8_t *corner = (const uint8_t *)job->source->buf + job->x.start * job->pixel_bytes;
    const uint8_t *rows[STRIP];
    uint8_t ends[STRIP][TILE] = {{0}};
    for (int r = 0; r < STRIP; r++)
        rows[r] = corner + (job->y.start + Py_MIN(top + r, job->y.length - 1)) * job->source->strides[0];
    for (Py_ssize_t done = 0, at = 0; done < job->row_bytes; done += TILE, at += TILE) {
        if (job->row_bytes - done < TILE) { /* a whole load would run past the row */
            for (int r = 0; r < STRIP; r++)
                rows[r] = memcpy(ends[r], rows[r] + done, job->row_bytes - done);
            at = 0;
        }
        __m256i tile[TILE];
        for (int r = 0; r < TILE; r++)
            tile[r] = _mm256_set_m128i(load_half(rows[r + TILE] + at), load_half(rows[r] + at));
        transpose(tile);
        for (int c = 0; c < TILE; c++)
            store(job->columns + (done + c) * STRIP, tile[c]);
    }
}

/* From `columns` into the ring, as its rows from `top` on. */
AVX2 static void blend_across(const Job *job, Py_ssize_t top) {
    const Axis x = job->x; /* a copy, which the compiler knows that no store can change */
    for (Py_ssize_t i = 0; i < x.size; i++) {
        Py_ssize_t column = job->mirrors_x ? x.size - 1 - i : i;
        for (Py_ssize_t c = 0; c < job->channels; c++)
            store(job->blended + (c * job->pitch + column) * STRIP, blend(&x, i, c * STRIP));
    }
    uint8_t *rows[STRIP];
    for (int r = 0; r < STRIP; r++)
        rows[r] = job->y.lines[Py_MIN(top + r, job->y.length - 1)];
    for (Py_ssize_t at = 0; at < job->channels * job->pitch; at += TILE) {
        __m256i tile[TILE];
        for (int c = 0; c < TILE; c++)
            tile[c] = load(job->blended + (at + c) * STRIP);
        transpose(tile);
        for (int r = 0; r < TILE; r++) {
            store_half(rows[r] + at, _mm256_castsi256_si128(tile[r]));
            store_half(rows[r + TILE] + at, _mm256_extracti128_si256(tile[r], 1));
        }
    }
}

/* From the ring into row `i` of each plane. One channel, which is grey, fills all planes. */
AVX2 static void blend_down(const Job *job, Py_ssize_t i) {
    const Axis y = job->y;
    const Py_ssize_t *strides = job->out->strides, width = job->x.size;
    uint8_t *first = (uint8_t *)job->out->buf + (job->mirrors_y ? y.size - 1 - i : i) * strides[1];
    for (Py_ssize_t plane = 0; plane < job->out->shape[0]; plane++) {
        uint8_t *row = first + plane * strides[0], end[STRIP];
        if (plane >= job->channels) {
            memcpy(row, first, width);
            continue;
        }
        Py_ssize_t at = 0, offset = plane * job->pitch;
        for (; at + STRIP <= width; at += STRIP)
            store(row + at, blend(&y, i, offset + at));
        if (at < width) {
            store(end, blend(&y, i, offset + at));
            memcpy(row + at, end, width - at);
        }
    }
}

static uint8_t *aligned(uint8_t *memory) { return memory + (-(uintptr_t)memory & (STRIP - 1)); }

/* False if memory runs out. */
static bool run(Job *job, const double box[4]) {
    Axis *x = &job->x, *y = &job->y;
    const Py_ssize_t *from = job->source->shape, *to = job->out->shape;
    uint8_t *memory[3] = {NULL};
    bool has_memory = plan(x, from[1], box[0], box[2], to[2]) && plan(y, from[0], box[1], box[3], to[1]);
    Py_ssize_t depth = y->taps + STRIP;
    if (has_memory) {
        job->channels = from[2];
        job->pixel_bytes = job->source->strides[1];
        job->row_bytes = (x->length - 1) * job->pixel_bytes + job->channels;
        job->pitch = round_up(x->size, STRIP);
        /* Each has one element to spare, for the alignment. */
        memory[0] = PyMem_RawCalloc(round_up(job->row_bytes, TILE) + 1, STRIP);
        memory[1] = PyMem_RawCalloc(job->channels * job->pitch + 1, STRIP);
        memory[2] = PyMem_RawCalloc(depth + 1, job->channels * job->pitch);
        has_memory = memory[0] && memory[1] && memory[2];
    }
    if (has_memory) {
        job->columns = aligned(memory[0]);
        job->blended = aligned(memory[1]);
        job->ring = aligned(memory[2]);
        /* Lines beyond the last have no weight, but are still loaded. */
        for (Py_ssize_t i = 0; i < x->length + x->taps; i++)
            x->lines[i] = job->columns + Py_MIN(i, x->length - 1) * job->pixel_bytes * STRIP;
        for (Py_ssize_t i = 0; i < y->length + y->taps; i++)
            y->lines[i] = job->ring + i % depth * job->channels * job->pitch;
        for (Py_ssize_t top = 0, i = 0; top < y->length; top += STRIP) {
            read_strip(job, top);
            blend_across(job, top);
            while (i < y->size && Py_MIN(y->first[i] + y->taps, y->length) <= top + STRIP)
                blend_down(job, i++);
        }
    }
    void *owned[] = {memory[0], memory[1], memory[2], x->first, x->weights, x->lines,
                     y->first,  y->weights, y->lines};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++)
        PyMem_RawFree(owned[i]);
    return has_memory;
}

static bool is_image(const Py_buffer *view) {
    return view->ndim == 3 && view->len > 0 && strcmp(view->format, "B") == 0 &&
           (view->strides[2] == 1 || view->shape[2] == 1);
}

/* Every address that `run` computes follows from what is checked here. */
static const char *complaint_about(const Py_buffer *source, const Py_buffer *out, const double box[4]) {
    if (!is_image(source) || !is_image(out))
        return "both images must be uint8 with three axes, not empty, and dense along the last";
    if (source->shape[1] > 1 && (source->strides[1] < source->shape[2] || source->strides[1] > 4))
        return "a source pixel must take one to four bytes";
    if (source->shape[2] != 1 && source->shape[2] != out->shape[0])
        return "the source must have one channel, or one for each plane";
    if (!(0 <= box[0] && box[0] < box[2] && box[2] <= source->shape[1] && /* false for NaN too */
          0 <= box[1] && box[1] < box[3] && box[3] <= source->shape[0]))
        return "the box must lie inside the source, and not be empty";
    return NULL;
}

static PyObject *resize(PyObject *module, PyObject *arguments) {
    PyObject *pixels, *planes;
    Py_buffer source = {0}, out = {0};
    double box[4];
    int mirrors_x, mirrors_y;
    if (PyArg_ParseTuple(arguments, "O(dddd)Opp", &pixels, &box[0], &box[1], &box[2], &box[3],
                         &planes, &mirrors_x, &mirrors_y) &&
        PyObject_GetBuffer(pixels, &source, PyBUF_RECORDS_RO) == 0 &&
        PyObject_GetBuffer(planes, &out, PyBUF_RECORDS) == 0) {
        Job job = {.source = &source, .out = &out, .mirrors_x = mirrors_x, .mirrors_y = mirrors_y};
        const char *complaint = complaint_about(&source, &out, box);
        if (complaint) {
            PyErr_SetString(PyExc_ValueError, complaint);
        } else {
            PyThreadState *thread = PyEval_SaveThread();
            bool had_memory = run(&job, box);
            PyEval_RestoreThread(thread);
            if (!had_memory)
                PyErr_NoMemory();
        }
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"resize", resize, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_resize", .m_methods = methods};
#endif

PyMODINIT_FUNC PyInit__resize(void) {
#ifdef AVX2
    if (__builtin_cpu_supports("avx2"))
        return PyModuleDef_Init(&definition);
#endif
    PyErr_SetString(PyExc_ImportError, "this processor has no AVX2");
    return NULL;
}
