/* Antialiased bicubic resize of interleaved 8-bit pixels into planes, with AVX2.
 *
 * It takes decoded pixels and a box, and parses no file. resize.py is its only caller.
 *
 * It uses torch's filter in torch's order: resize horizontally, round to 8 bits, resize vertically.
 * Vector instructions are only efficient at blending whole lines. So for the horizontal step, a
 * strip of 32 rows is transposed, blended as columns, and transposed back, which also separates the
 * channels. The resulting rows go into a ring buffer that is just deep enough for the vertical
 * step. All work thus stays in the CPU cache, and each output byte is written once.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE_AVX2 static inline __attribute__((target("avx2"), always_inline))

enum {
    STRIP = 32,  /* bytes in a vector, and so the number of rows in a strip */
    TILE = 16,   /* bytes in half a vector, which is how far its shuffles reach */
    AT_ONCE = 4, /* vectors whose sums fit into the registers */
    CACHE_LINE = 64,
    ONE = 1 << 14,       /* the weight 1.0, in fixed point */
    MOST_REDUCTION = 32, /* each tap adds a rounding error, and beyond this their sum could show */
    MOST_TAPS = 4 * MOST_REDUCTION,
};

typedef Py_ssize_t Index;

/* The source pixels and the weights of each output pixel, along one axis. */
typedef struct {
    Index start, length; /* the range of source pixels that is used */
    Index size;          /* of the output */
    Index taps;          /* source pixels for each output pixel; the last may have no weight */
    Index *first;        /* [size]: the first tap of each, counted from `start` */
    uint32_t *weights;   /* [size][taps] of int16, doubled since 32 bits broadcast fastest */
    uint8_t **lines;     /* [length + taps]: where each source column or row is kept */
} Axis;

typedef struct {
    Py_buffer source, out; /* [height][width][channels], and [3][height][width] */
    double left, top, right, bottom;
    int mirrors_x, mirrors_y;
    Axis x, y;
    Index channels;
    Index row_bytes;  /* bytes read from each source row */
    Index pitch;      /* the output's width, rounded up to whole vectors */
    uint8_t *columns; /* [row_bytes][STRIP]: the strip, transposed */
    uint8_t *blended; /* [channels][pitch][STRIP]: the strip's output columns */
    void *owned[9];
    int allocations;
} Job;

/* Returns zeroed memory that is aligned for vectors. It is freed when the job ends. */
static void *allocate(Job *job, Index count, Index bytes) {
    void *memory = job->owned[job->allocations++] = _mm_malloc(count * bytes, STRIP);
    return memory ? memset(memory, 0, count * bytes) : NULL;
}

static Index round_up(Index n, Index step) { return (n + step - 1) / step * step; }

static double bicubic(double distance) {
    double x = fabs(distance);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

/* Fills `axis` for resizing the span from `low` to `high` to `size` pixels. The source has `side`
 * pixels along this axis. Returns false if memory runs out. */
static bool plan(Job *job, Axis *axis, Index side, double low, double high, Index size) {
    double step = (high - low) / size, stretch = step > 1 ? step : 1;
    Index taps = axis->taps = Py_MIN((Index)ceil(4 * stretch), side);
    axis->size = size;
    axis->first = allocate(job, size, sizeof *axis->first);
    axis->weights = allocate(job, size * taps, sizeof *axis->weights);
    axis->lines = allocate(job, side + taps, sizeof *axis->lines);
    if (!axis->first || !axis->weights || !axis->lines)
        return false;
    for (Index i = 0; i < size; i++) {
        double centre = low + (i + 0.5) * step, sums[MOST_TAPS], sum = 0;
        Index first = Py_MAX(0, (Index)(centre - 2 * stretch + 0.5));
        Index count = Py_MIN(taps, side - first);
        for (Index k = 0; k < count; k++)
            sums[k] = sum += bicubic((first + k + 0.5 - centre) * (1 / stretch));
        /* Rounding the running sum makes the weights add up to one, so flat colours are exact. */
        for (Index k = 0, given = 0; k < count; k++) {
            Index due = _mm_cvtsd_si32(_mm_set_sd(sums[k] * (ONE / sum)));
            axis->weights[i * taps + k] = (uint16_t)(due - given) * 0x10001u;
            given = due;
        }
        if (i == 0)
            axis->start = first;
        axis->first[i] = first - axis->start;
        axis->length = axis->first[i] + count;
    }
    return true;
}

INLINE_AVX2 __m256i load(const uint8_t *at) { return _mm256_loadu_si256((const __m256i *)at); }
INLINE_AVX2 __m128i load_half(const uint8_t *at) { return _mm_loadu_si128((const __m128i *)at); }
INLINE_AVX2 void store(uint8_t *at, __m256i bytes) { _mm256_storeu_si256((__m256i *)at, bytes); }
INLINE_AVX2 void store_half(uint8_t *at, __m128i bytes) { _mm_storeu_si128((__m128i *)at, bytes); }

/* Converts between unsigned bytes and the signed bytes that `blend` works on. */
INLINE_AVX2 __m256i recentred(__m256i bytes) { return bytes ^ _mm256_set1_epi8(-128); }

/* Computes `count` vectors of output line `i`, starting at `offset` in each of its source lines.
 * A byte becomes the high half of a word, so its product with a weight has 7 bits of fraction. */
INLINE_AVX2 void blend(const Axis *axis, Index i, Index offset, int count, __m256i *out) {
    uint8_t *const *lines = axis->lines + axis->first[i];
    __m256i zero = _mm256_setzero_si256(), low[AT_ONCE], high[AT_ONCE];
    for (int v = 0; v < count; v++)
        low[v] = high[v] = _mm256_set1_epi16(1 << 6); /* a half, so that the shift rounds */
    for (Index k = 0; k < axis->taps; k++) {
        __m256i weight = _mm256_set1_epi32(axis->weights[i * axis->taps + k]);
        for (int v = 0; v < count; v++) {
            __m256i bytes = load(lines[k] + offset + v * STRIP);
            __m256i a = _mm256_unpacklo_epi8(zero, bytes), b = _mm256_unpackhi_epi8(zero, bytes);
            low[v] = _mm256_add_epi16(low[v], _mm256_mulhrs_epi16(a, weight));
            high[v] = _mm256_add_epi16(high[v], _mm256_mulhrs_epi16(b, weight));
        }
    }
    for (int v = 0; v < count; v++)
        out[v] = _mm256_packs_epi16(_mm256_srai_epi16(low[v], 7), _mm256_srai_epi16(high[v], 7));
}

/* Each half of the vectors is a 16 x 16 tile. Four perfect shuffles transpose one. */
INLINE_AVX2 void transpose(__m256i tile[TILE]) {
    for (int shuffle = 0; shuffle < 4; shuffle++) {
        __m256i next[TILE];
        for (int i = 0; i < TILE / 2; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(tile[i], tile[i + TILE / 2]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(tile[i], tile[i + TILE / 2]);
        }
        for (int i = 0; i < TILE; i++)
            tile[i] = next[i];
    }
}

/* Finds the source rows of the strip at `top`. Past the end, the last row is repeated. */
static void find_rows(const Job *job, Index top, const uint8_t *rows[STRIP]) {
    const uint8_t *column = (const uint8_t *)job->source.buf + job->x.start * job->channels;
    for (int r = 0; r < STRIP; r++) {
        Index row = job->y.start + Py_MIN(top + r, job->y.length - 1);
        rows[r] = column + row * job->source.strides[0];
    }
}

/* Transposes a strip of source rows into `columns`. */
AVX2 static void read_strip(const Job *job, Index top) {
    const uint8_t *rows[STRIP];
    uint8_t ends[STRIP][TILE] = {{0}};
    find_rows(job, top, rows);
    for (Index done = 0, at = 0; done < job->row_bytes; done += TILE, at += TILE) {
        if (job->row_bytes - done < TILE) { /* a whole load would run past the row */
            for (int r = 0; r < STRIP; r++)
                rows[r] = memcpy(ends[r], rows[r] + done, job->row_bytes - done);
            at = 0;
        }
        __m256i tile[TILE];
        for (int r = 0; r < TILE; r++) {
            __m256i upper = _mm256_castsi128_si256(load_half(rows[r] + at));
            tile[r] = _mm256_inserti128_si256(upper, load_half(rows[r + TILE] + at), 1);
        }
        transpose(tile);
        uint8_t *columns = job->columns + done * STRIP;
        for (int c = 0; c < TILE; c++)
            store(columns + c * STRIP, recentred(tile[c]));
    }
}

/* Resizes `columns` into `blended`. Memory is idle meanwhile, so the next strip is prefetched. */
INLINE_AVX2 void blend_across(const Job *job, Index top, int channels) {
    const Axis x = job->x; /* a copy, so the compiler knows that no store changes it */
    const uint8_t *next[STRIP];
    find_rows(job, top + STRIP, next);
    size_t fetched = 0, to_fetch = job->row_bytes / CACHE_LINE * STRIP;
    size_t each = to_fetch / x.size + 1, plane = job->pitch * STRIP;
    for (Index i = 0; i < x.size; i++) {
        for (size_t stop = Py_MIN(fetched + each, to_fetch); fetched < stop; fetched++)
            _mm_prefetch(next[fetched % STRIP] + fetched / STRIP * CACHE_LINE, _MM_HINT_T1);
        uint8_t *column = job->blended + (job->mirrors_x ? x.size - 1 - i : i) * STRIP;
        __m256i bytes[3];
        blend(&x, i, 0, channels, bytes);
        for (int c = 0; c < channels; c++)
            store(column + c * plane, bytes[c]);
    }
}

/* Transposes `blended` back into rows of the ring buffer. */
AVX2 static void keep_strip(const Job *job, Index top) {
    uint8_t *rows[STRIP];
    for (int r = 0; r < STRIP; r++)
        rows[r] = job->y.lines[Py_MIN(top + r, job->y.length - 1)];
    for (Index at = 0; at < job->channels * job->pitch; at += TILE) {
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

/* Blends rows of the ring buffer into row `i` of each plane. A grey source fills all three. */
AVX2 static void blend_down(const Job *job, Index i) {
    const Axis y = job->y;
    const Index *strides = job->out.strides, width = job->x.size;
    uint8_t *red = (uint8_t *)job->out.buf + (job->mirrors_y ? y.size - 1 - i : i) * strides[1];
    for (Index plane = 0; plane < job->channels; plane++) {
        uint8_t *row = red + plane * strides[0];
        Index at = 0, offset = plane * job->pitch;
        __m256i bytes[AT_ONCE];
        for (; at + AT_ONCE * STRIP <= width; at += AT_ONCE * STRIP) {
            blend(&y, i, offset + at, AT_ONCE, bytes);
            for (int v = 0; v < AT_ONCE; v++)
                store(row + at + v * STRIP, recentred(bytes[v]));
        }
        for (; at < width; at += STRIP) {
            blend(&y, i, offset + at, 1, bytes);
            __m256i last = recentred(bytes[0]);
            if (at + STRIP <= width)
                store(row + at, last);
            else
                memcpy(row + at, &last, width - at);
        }
    }
    for (Index plane = job->channels; plane < 3; plane++)
        memmove(red + plane * strides[0], red, width);
}

/* Plans both axes and allocates the buffers. Returns false if memory runs out. */
static bool prepare(Job *job) {
    Axis *x = &job->x, *y = &job->y;
    const Index *from = job->source.shape, *to = job->out.shape;
    if (!plan(job, x, from[1], job->left, job->right, to[2]) ||
        !plan(job, y, from[0], job->top, job->bottom, to[1]))
        return false;
    job->channels = from[2];
    job->row_bytes = x->length * job->channels;
    job->pitch = round_up(x->size, STRIP);
    Index depth = y->taps + STRIP, ring_row = job->channels * job->pitch;
    uint8_t *ring = allocate(job, depth, ring_row);
    job->columns = allocate(job, round_up(job->row_bytes, TILE), STRIP);
    job->blended = allocate(job, ring_row, STRIP);
    if (!ring || !job->columns || !job->blended)
        return false;
    /* Lines beyond the last have no weight, but are still loaded. */
    for (Index i = 0; i < x->length + x->taps; i++)
        x->lines[i] = job->columns + Py_MIN(i, x->length - 1) * job->channels * STRIP;
    for (Index i = 0; i < y->length + y->taps; i++)
        y->lines[i] = ring + i % depth * ring_row;
    return true;
}

AVX2 static void run(const Job *job) {
    const Axis *y = &job->y;
    for (Index top = 0, i = 0; top < y->length; top += STRIP) {
        read_strip(job, top);
        if (job->channels == 1) /* as a constant, so that the sums stay in registers */
            blend_across(job, top, 1);
        else
            blend_across(job, top, 3);
        keep_strip(job, top);
        while (i < y->size && Py_MIN(y->first[i] + y->taps, y->length) <= top + STRIP)
            blend_down(job, i++);
    }
}

static bool is_image(const Py_buffer *view) {
    return view->ndim == 3 && view->len > 0 && strcmp(view->format, "B") == 0 &&
           (view->strides[2] == 1 || view->shape[2] == 1);
}

static bool is_span(double low, double high, Index side, Index size) {
    return 0 <= low && low < high && high <= side && (high - low) / size <= MOST_REDUCTION;
}

/* Returns why the arguments are invalid, or NULL. These checks keep `run` within bounds. */
static const char *complaint_about(const Job *job) {
    if (!is_image(&job->source) || !is_image(&job->out))
        return "both images must be uint8 with three axes, not empty, and dense along the last";
    const Index *from = job->source.shape, *to = job->out.shape;
    if ((from[2] != 1 && from[2] != 3) || to[0] != 3)
        return "there must be one or three channels, and three planes";
    if (from[1] > 1 && job->source.strides[1] != from[2])
        return "the pixels of a source row must follow each other";
    if (!is_span(job->left, job->right, from[1], to[2]) ||
        !is_span(job->top, job->bottom, from[0], to[1]))
        return "the box must lie inside the source, and be neither empty nor reduced too far";
    return NULL;
}

static PyObject *resize(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pixels, *planes;
    Job job = {0};
    if (PyArg_ParseTuple(arguments, "O(dddd)Opp", &pixels, &job.left, &job.top, &job.right,
                         &job.bottom, &planes, &job.mirrors_x, &job.mirrors_y) &&
        PyObject_GetBuffer(pixels, &job.source, PyBUF_RECORDS_RO) == 0 &&
        PyObject_GetBuffer(planes, &job.out, PyBUF_RECORDS) == 0) {
        const char *complaint = complaint_about(&job);
        if (complaint) {
            PyErr_SetString(PyExc_ValueError, complaint);
        } else {
            bool has_memory;
            Py_BEGIN_ALLOW_THREADS
            has_memory = prepare(&job);
            if (has_memory)
                run(&job);
            while (job.allocations)
                _mm_free(job.owned[--job.allocations]);
            Py_END_ALLOW_THREADS
            if (!has_memory)
                PyErr_NoMemory();
        }
    }
    PyBuffer_Release(&job.source);
    PyBuffer_Release(&job.out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"resize", resize, METH_VARARGS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_resize", .m_methods = methods};
#endif

PyMODINIT_FUNC PyInit__resize(void) {
#ifdef AVX2
    if (__builtin_cpu_supports("avx2"))
        return PyModuleDef_Init(&definition);
#endif
    PyErr_SetString(PyExc_ImportError, "the C kernel needs AVX2, and GCC or Clang to build it");
    return NULL;
}
