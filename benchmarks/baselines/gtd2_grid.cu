// Projected, averaged GTD2 as one would write it in CUDA: a thread for each run, state in registers.
// The sizes and constants in capitals come from the compiler's command line.
// A C++ compiler makes a loop of it instead, which is how it is tested without a GPU.
#include <math.h>
#include <stdint.h>

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE static inline
struct float4 { float x, y, z, w; };
#endif

// An alias slot is {chance, that edge, other edge, -}, and an edge is {next state, reward, ratio, -}.
struct Arrays {
    const float4 *slots, *edges, *features;
    const uint32_t *starts;  // [seed, 5]: the generator's words, then the first state
    const float *alphas;     // [step, step size]
    float *sums;             // [seed, step size, 2, feature]
};

DEVICE void load_row(const float4 *features, int state, float *row) {
#pragma unroll
    for (int i = 0; i < FEATURES; i += 4) {
        float4 four = features[(state * FEATURES + i) / 4];
        row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
    }
}

DEVICE float dot(const float *a, const float *b) {
    float sum[4] = {0};
#pragma unroll
    for (int i = 0; i < FEATURES; i++) sum[i % 4] += a[i] * b[i];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// Add x to its sum, move it by step × direction, and project it if it left the ball.
DEVICE void move(float *x, float *sum, float alpha, float step, const float *direction) {
#pragma unroll
    for (int i = 0; i < FEATURES; i++) sum[i] += alpha * x[i], x[i] += step * direction[i];
    float square = dot(x, x);
    if (square > RADIUS * RADIUS) {
        float factor = RADIUS / sqrtf(square);
#pragma unroll
        for (int i = 0; i < FEATURES; i++) x[i] *= factor;
    }
}

DEVICE void one_run(Arrays in, int64_t run, int64_t steps) {
    const uint32_t *start = in.starts + run / STEP_SIZES * 5;
    uint32_t a = start[0], b = start[1], c = start[2], d = start[3];
    int state = start[4];
    float x[FEATURES] = {0}, y[FEATURES] = {0}, x_sum[FEATURES] = {0}, y_sum[FEATURES] = {0};
    float phi[FEATURES], following[FEATURES], slope[FEATURES];
    load_row(in.features, state, following);
    for (int64_t t = 0; t < steps; t++) {
        // Marsaglia's (2003) 128-bit xorshift generator: far cheaper than Threefry.
        uint32_t mixed = a ^ (a << 11);
        a = b, b = c, c = d, d ^= (d >> 19) ^ mixed ^ (mixed >> 8);
        float point = (d >> 9) * (SLOTS * 0x1p-23f), whole = floorf(point);
        float4 slot = in.slots[state * SLOTS + (int)whole];
        float4 edge = in.edges[(int)(point - whole < slot.x ? slot.y : slot.z)];
        state = (int)edge.x;
#pragma unroll
        for (int i = 0; i < FEATURES; i++) phi[i] = following[i];
        load_row(in.features, state, following);
#pragma unroll
        for (int i = 0; i < FEATURES; i++) slope[i] = phi[i] - DISCOUNT * following[i];
        float alpha = in.alphas[t * STEP_SIZES + run % STEP_SIZES];
        float error = edge.y - dot(slope, x), guess = dot(phi, y);
        move(x, x_sum, alpha, alpha * edge.z * guess, slope);
        move(y, y_sum, alpha, alpha * (edge.z * error - guess), phi);
    }
    float *sums = in.sums + run * 2 * FEATURES;
#pragma unroll
    for (int i = 0; i < FEATURES; i++) sums[i] = x_sum[i], sums[FEATURES + i] = y_sum[i];
}

// `pointers` are the members of Arrays on the host, and `bytes` their sizes. Returns CUDA's status.
#ifdef __CUDACC__
__global__ void kernel(Arrays in, int64_t runs, int64_t steps) {
    int64_t run = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (run < runs) one_run(in, run, steps);
}

extern "C" int all_runs(void **pointers, const int64_t *bytes, int64_t runs, int64_t steps) {
    union { void *each[6]; Arrays all; } device = {};
    for (int i = 0; i < 6; i++) cudaMalloc(device.each + i, bytes[i]);
    for (int i = 0; i < 5; i++) cudaMemcpy(device.each[i], pointers[i], bytes[i], cudaMemcpyHostToDevice);
    kernel<<<(runs + 63) / 64, 64>>>(device.all, runs, steps);
    cudaMemcpy(pointers[5], device.each[5], bytes[5], cudaMemcpyDeviceToHost);
    for (int i = 0; i < 6; i++) cudaFree(device.each[i]);
    return cudaGetLastError();
}
#else
extern "C" int all_runs(void **pointers, const int64_t *, int64_t runs, int64_t steps) {
    for (int64_t run = 0; run < runs; run++) one_run(*(Arrays *)pointers, run, steps);
    return 0;
}
#endif
