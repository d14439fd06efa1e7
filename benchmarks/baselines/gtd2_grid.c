// Projected, averaged GTD2 with AVX2 intrinsics: the practical limit of one core.
// Eight seeds lie in the lanes, and all step sizes learn from each sample.
// The sizes and constants in capitals come from the compiler's command line.
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

typedef __m256 floats;
typedef __m256i words;
#define splat _mm256_set1_ps
#define fma _mm256_fmadd_ps

// An alias slot is {chance, that edge, other edge, -}, and an edge is {next state, reward, ratio, -}.
typedef struct { const float *slots, *edges, *features; } tables;
typedef struct { floats x[FEATURES], y[FEATURES], x_sum[FEATURES], y_sum[FEATURES]; } learner;

// Marsaglia's (2003) 128-bit xorshift generator: far cheaper than Threefry.
static inline words next_word(words s[4]) {
    words t = s[0] ^ _mm256_slli_epi32(s[0], 11);
    s[0] = s[1], s[1] = s[2], s[2] = s[3];
    return s[3] ^= _mm256_srli_epi32(s[3], 19) ^ t ^ _mm256_srli_epi32(t, 8);
}

// Load each lane's row of `width` floats, and transpose them four columns at a time.
static inline void rows(const float *table, words index, int width, floats *out) {
    int32_t at[8];
    _mm256_storeu_si256((words *)at, _mm256_mullo_epi32(index, _mm256_set1_epi32(width)));
    for (int i = 0; i < width; i += 4) {
        floats r[4];
        for (int k = 0; k < 4; k++)
            r[k] = _mm256_loadu2_m128(table + at[k + 4] + i, table + at[k] + i);
        floats a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        floats c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        out[i] = _mm256_shuffle_ps(a, b, 0x44), out[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
        out[i + 2] = _mm256_shuffle_ps(c, d, 0x44), out[i + 3] = _mm256_shuffle_ps(c, d, 0xEE);
    }
}

static inline floats dot(const floats *a, const floats *b) {
    floats sum[4] = {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]};
    for (int i = 4; i < FEATURES; i++) sum[i % 4] = fma(a[i], b[i], sum[i % 4]);
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// Add x to its sum, move it by step × direction, and project it if any lane left the ball.
static inline void move(floats *x, floats *sum, floats alpha, floats step, const floats *direction) {
    floats squares[4] = {0};
    for (int i = 0; i < FEATURES; i++) {
        floats old = x[i], moved = fma(step, direction[i], old);
        sum[i] = fma(alpha, old, sum[i]);
        x[i] = moved;
        squares[i % 4] = fma(moved, moved, squares[i % 4]);
    }
    floats square = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    floats outside = _mm256_cmp_ps(square, splat(RADIUS * RADIUS), _CMP_GT_OQ);
    if (__builtin_expect(_mm256_movemask_ps(outside), 0)) {
        floats factor = _mm256_min_ps(splat(1), splat(RADIUS) / _mm256_sqrt_ps(square));
        for (int i = 0; i < FEATURES; i++) x[i] *= factor;
    }
}

// `start` is [5, 8]: the generator's words, then the first states. `alphas` is [step, step size].
// `sums` receives [step size, 2, feature, 8].
void eight_seeds(const tables *mdp, const int32_t *start, const float *alphas, int64_t steps,
                 float *sums) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    learner learners[STEP_SIZES] = {0};
    words s[5];
    memcpy(s, start, sizeof s);
    words state = s[4];
    floats both[2][FEATURES], slope[FEATURES], slot[4], edge[4];
    rows(mdp->features, state, FEATURES, both[0]);
    for (int64_t t = 0; t < steps; t++) {
        floats point = _mm256_cvtepi32_ps(_mm256_srli_epi32(next_word(s), 9)) * splat(SLOTS * 0x1p-23f);
        floats whole = _mm256_floor_ps(point);
        words first = _mm256_mullo_epi32(state, _mm256_set1_epi32(SLOTS));
        rows(mdp->slots, _mm256_add_epi32(first, _mm256_cvttps_epi32(whole)), 4, slot);
        floats keep = _mm256_cmp_ps(point - whole, slot[0], _CMP_LT_OQ);
        rows(mdp->edges, _mm256_cvttps_epi32(_mm256_blendv_ps(slot[2], slot[1], keep)), 4, edge);
        state = _mm256_cvttps_epi32(edge[0]);
        floats *phi = both[t & 1], *following = both[~t & 1], reward = edge[1], ratio = edge[2];
        rows(mdp->features, state, FEATURES, following);
        for (int i = 0; i < FEATURES; i++) slope[i] = fma(splat(-DISCOUNT), following[i], phi[i]);
        for (int k = 0; k < STEP_SIZES; k++) {
            learner *l = learners + k;
            floats alpha = splat(alphas[t * STEP_SIZES + k]);
            floats error = reward - dot(slope, l->x), guess = dot(phi, l->y);
            // The barrier has the compiler load the vectors again, instead of spilling them.
            __asm__ volatile("" : : "r"(l), "r"(slope), "r"(phi) : "memory");
            move(l->x, l->x_sum, alpha, alpha * ratio * guess, slope);
            move(l->y, l->y_sum, alpha, alpha * (ratio * error - guess), phi);
        }
    }
    for (int k = 0; k < STEP_SIZES; k++)
        memcpy(sums + k * 2 * FEATURES * 8, (floats *)(learners + k) + 2 * FEATURES,
               2 * FEATURES * sizeof(floats));
    _mm_setcsr(mode);
}
