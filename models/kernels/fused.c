// Matrix products with a tile's pair products x[i]·x[j], which are formed in the cache where they
// are used. fused.py compiles this for the processor at hand, and explains the arguments.
//
// A word is 32 bits of a factor: one float or, with -DBFLOAT16, two bfloat16 numbers that are
// neighbours along the summed axis. Sums are always float32.
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "fused_block.h"

#define COLUMNS (VECTORS * LANES)
// How many words of columns a pass of `outer_sum` takes.
#define SPAN 128
#define EACH(i, count) for (long i = 0; i < (count); i++)

// Row p of an operand is values[low[p]] · values[high[p]] · scale, or just values[p] without pairs.
typedef struct {
    const float *values, *scale;
    const long *low, *high;
    long size, rows;
} Operand;

static long least(long a, long b) { return a < b ? a : b; }
static long rounded_up(long count, long step) { return (count + step - 1) / step * step; }
static void *vectors(long count) { return aligned_alloc(sizeof(vec), count * sizeof(vec)); }

// Copies `width` vectors of each row, from column `first`. The scale, or ones, is one more row.
static void load_tile(vec *tile, const Operand *from, long first, long columns, long width) {
    long count = least(width * LANES, columns - first);
    if (count < width * LANES) memset(tile, 0, (from->size + 1) * width * sizeof(vec));
    EACH(i, from->size) memcpy(tile + i * width, from->values + i * columns + first, 4 * count);
    float *scale = (float *)(tile + from->size * width);
    EACH(n, count) scale[n] = from->scale ? from->scale[first + n] : 1;
}

static inline vec row_of(const Operand *of, const vec *tile, long width, long p, long v) {
    if (p >= of->rows) return (vec){0};
    if (!of->low) return tile[p * width + v];
    vec product = tile[of->low[p] * width + v] * tile[of->high[p] * width + v];
    return of->scale ? product * tile[of->size * width + v] : product;
}

// With one number in a word, `second` is not used.
static inline vec packed(vec first, vec second) {
#ifdef BFLOAT16
    return (vec)((((words)first + 0x8000) >> 16) | (((words)second + 0x8000) & 0xFFFF0000));
#else
    return first;
#endif
}

static inline void transpose(vec square[LANES]) {
    _Pragma("GCC unroll 4") for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        _Pragma("GCC unroll 8") EACH(i, LANES / 2) {
            mixed[2 * i] = INTERLEAVE(square[i], square[i + LANES / 2], 0);
            mixed[2 * i + 1] = INTERLEAVE(square[i], square[i + LANES / 2], LANES / 2);
        }
        _Pragma("GCC unroll 16") EACH(i, LANES) square[i] = mixed[i];
    }
}

// Takes `matrix` [result->rows, depth] times `operand`. Row r of the matrix is zero outside
// starts[r] to stops[r], and neither falls with r. `out` gets that product or, if `result` has
// pairs, the gradient in result->values of the product's dot with those pairs. Gives 0 if it ran.
int multiply(const float *matrix, long depth, const long *starts, const long *stops,
             const Operand *operand, const Operand *result, float *out, long columns, int threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        long words_deep = depth / PER_WORD, own = (operand->size + 1) * VECTORS;
        long other = (result->size + 1) * VECTORS;
        vec *tile = vectors(own + 2 * other + words_deep * VECTORS), block[ROWS][VECTORS];
        failed = !tile || !start_blocks();
#pragma omp for schedule(dynamic, 8)
        for (long first = 0; first < columns; first += COLUMNS) {
            if (failed) continue;
            vec *x = tile + own, *sums = x + other, *panel = sums + other;
            load_tile(tile, operand, first, columns, VECTORS);
            EACH(k, words_deep) EACH(v, VECTORS) {
                panel[k * VECTORS + v] = packed(row_of(operand, tile, VECTORS, k * PER_WORD, v),
                                                row_of(operand, tile, VECTORS, 2 * k + 1, v));
            }
            if (result->low) load_tile(x, result, first, columns, VECTORS);
            memset(sums, 0, other * sizeof(vec));
            for (long top = 0; top < result->rows; top += ROWS) {
                long rows = least(ROWS, result->rows - top);
                long start = starts[top] / PER_WORD / STEP * STEP;
                long stop = rounded_up(stops[top + rows - 1], PER_WORD * STEP) / PER_WORD;
                multiply_block(matrix + top * words_deep + start, words_deep,
                               panel + start * VECTORS, stop - start, block[0], VECTORS, 0);
                if (!result->low) {
                    memcpy(sums + top * VECTORS, block, rows * sizeof block[0]);
                    continue;
                }
                EACH(r, rows) {
                    long low = result->low[top + r] * VECTORS;
                    long high = result->high[top + r] * VECTORS;
                    EACH(v, VECTORS) sums[low + v] += block[r][v] * x[high + v];
                    EACH(v, VECTORS) sums[high + v] += block[r][v] * x[low + v];
                }
            }
            long count = least(COLUMNS, columns - first);
            EACH(i, result->size) memcpy(out + i * columns + first, sums + i * VECTORS, 4 * count);
        }
        end_blocks();
        free(tile);
    }
    return failed;
}

// Adds `left` times the transpose of `right` to each thread's own matrix in `sums`, which is
// [threads, height, width], but only up to about stops[r] in row r. Gives 0 if it ran.
int outer_sum(const Operand *left, const Operand *right, const long *stops, float *sums,
              long height, long width, long columns, int threads) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        const long across = SPAN / LANES, wide = across * PER_WORD;
        long lefts = (left->size + 1) * wide, rights = (right->size + 1) * wide;
        vec *tile = vectors(lefts + rights + height * across + SPAN * VECTORS);
        vec *own = (vec *)(sums + omp_get_thread_num() * height * width);
        failed = !tile || !start_blocks();
        // A fixed share for each thread, so that the sums round the same way in every run.
#pragma omp for schedule(static)
        for (long first = 0; first < columns; first += wide * LANES) {
            if (failed) continue;
            vec *x = tile + lefts, *matrix = x + rights, *panel = matrix + height * across;
            load_tile(tile, left, first, columns, wide);
            load_tile(x, right, first, columns, wide);
            EACH(r, rounded_up(left->rows, ROWS)) EACH(v, across) {
                matrix[r * across + v] = packed(row_of(left, tile, wide, r, v),
                                                row_of(left, tile, wide, r, wide - 1 - v));
            }
            for (long edge = 0; edge < right->rows; edge += COLUMNS) {
                EACH(part, VECTORS) EACH(v, across) {
                    vec square[LANES];
                    EACH(i, LANES) {
                        long p = edge + part * LANES + i;
                        square[i] = packed(row_of(right, x, wide, p, v),
                                           row_of(right, x, wide, p, wide - 1 - v));
                    }
                    transpose(square);
                    EACH(i, LANES) panel[(v * LANES + i) * VECTORS + part] = square[i];
                }
                for (long top = 0; top < left->rows; top += ROWS) {
                    if (edge >= stops[least(top + ROWS, left->rows) - 1]) continue;
                    multiply_block((float *)(matrix + top * across), SPAN, panel, SPAN,
                                   own + (top * width + edge) / LANES, width / LANES, 1);
                }
            }
        }
        end_blocks();
        free(tile);
    }
    return failed;
}
