// The innermost product of fused.c, for each kind of processor.
//
// multiply_block sets, or adds to, `out` [ROWS, VECTORS] the product of `matrix` [ROWS, depth] and
// `panel` [depth, VECTORS]. The depth is in words, and a multiple of STEP. The matrix's stride is
// in words, and that of `out` in vectors. A thread calls it between start_blocks and end_blocks.

#define MIX2(n) n, n + LANES, n + 1, n + 1 + LANES
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define MIX(n) MIX2(n), MIX2(n + 2), MIX2(n + 4), MIX2(n + 6)
#elif defined(__AVX__)
#define LANES 8
#define MIX(n) MIX2(n), MIX2(n + 2)
#else
#define LANES 4
#define MIX(n) MIX2(n)
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint32_t word __attribute__((may_alias));

// Half of each of two vectors, from lane n on, taking turns.
#ifdef __clang__
#define INTERLEAVE(a, b, n) __builtin_shufflevector(a, b, MIX(n))
#else
#define INTERLEAVE(a, b, n) __builtin_shuffle(a, b, (words){MIX(n)})
#endif

// Without instructions for bfloat16, or a compiler that knows them, float32 is faster.
#if defined(BFLOAT16) && !defined(__AVX512BF16__)
#undef BFLOAT16
#endif
#ifdef BFLOAT16
#define PER_WORD 2
#else
#define PER_WORD 1
#endif
const int numbers_per_word = PER_WORD;

#if defined(BFLOAT16) && defined(__AMX_BF16__)
#include <sys/syscall.h>
#include <unistd.h>
#define ROWS 32
#define VECTORS 2
#define STEP 16
// GCC's tile intrinsics don't tell the optimiser which memory they touch.
#define FENCE __asm__ volatile("" ::: "memory")

static int start_blocks(void) {
    // Palette 1, and eight tiles of 16 rows of 64 bytes.
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes __attribute__((aligned(64))) = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = 16}};
    // Linux lets a process use tiles once it has asked: ARCH_REQ_XCOMP_PERM for XTILEDATA.
    if (syscall(SYS_arch_prctl, 0x1023, 18)) return 0;
    _tile_loadconfig(&shapes);
    return 1;
}

static void end_blocks(void) { _tile_release(); }

static inline void multiply_block(const float *matrix, long stride, const vec *panel, long depth,
                                  vec *out, long out_stride, int adds) {
    vec *lower = out + 16 * out_stride;
    long out_bytes = 64 * out_stride;
    FENCE;
    if (adds) {
        _tile_loadd(0, out, out_bytes);
        _tile_loadd(1, out + 1, out_bytes);
        _tile_loadd(2, lower, out_bytes);
        _tile_loadd(3, lower + 1, out_bytes);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (long k = 0; k < depth; k += STEP) {
        _tile_loadd(4, matrix + k, 4 * stride);
        _tile_loadd(6, panel + k * VECTORS, 64 * VECTORS);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, panel + k * VECTORS + 1, 64 * VECTORS);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, matrix + 16 * stride + k, 4 * stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, out, out_bytes);
    _tile_stored(1, out + 1, out_bytes);
    _tile_stored(2, lower, out_bytes);
    _tile_stored(3, lower + 1, out_bytes);
    FENCE;
}

#else
// The sums take three quarters of the vector registers.
#define ROWS 6
#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define STEP 1

static int start_blocks(void) { return 1; }
static void end_blocks(void) {}

static inline vec plus_product(vec sum, const float *one, vec many) {
#ifdef BFLOAT16
    return _mm512_dpbf16_ps(sum, (__m512bh)many, (__m512bh)_mm512_set1_epi32(*(const word *)one));
#else
    return sum + *one * many;
#endif
}

#define EACH_SUM                                                                                   \
    _Pragma("GCC unroll 6") for (int r = 0; r < ROWS; r++)                                         \
    _Pragma("GCC unroll 4") for (int v = 0; v < VECTORS; v++)

static inline void multiply_block(const float *matrix, long stride, const vec *panel, long depth,
                                  vec *out, long out_stride, int adds) {
    vec sums[ROWS][VECTORS];
    EACH_SUM sums[r][v] = (vec){0};
    if (adds) EACH_SUM __builtin_prefetch(out + r * out_stride + v);
    for (long k = 0; k < depth; k++, matrix++, panel += VECTORS)
        EACH_SUM sums[r][v] = plus_product(sums[r][v], matrix + r * stride, panel[v]);
    if (adds) EACH_SUM sums[r][v] += out[r * out_stride + v];
    EACH_SUM out[r * out_stride + v] = sums[r][v];
}
#endif
