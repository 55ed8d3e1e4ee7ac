// Vectors as wide as the instruction set that this file is compiled for, and the one product that all kernels use.
// All arithmetic is fp32. `Element` is how tensors are stored: float, or bf16 under -DELEMENT_BF16.
#pragma once

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>
#include <type_traits>
#include <utility>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 4;
#else
constexpr int LANES = 4, TILE_ROWS = 4;
#endif
constexpr int TILE_VECTORS = 3;  // with TILE_ROWS, as many sums as the registers hold
constexpr int LINE = 64;         // bytes in a cache line

#define KERNEL extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Integers{__VA_ARGS__})
#endif

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES)));

struct Bf16 {
    uint16_t bits;
};
struct __attribute__((may_alias, packed)) Pair {  // two bf16 that are neighbours along a product's inner index
    uint32_t bits;
};
// Large products read both operands as 32-bit words.
#ifdef ELEMENT_BF16
typedef Bf16 Element;
typedef Pair Word;
#else
typedef float Element;
typedef float Word;
#endif
constexpr Size PER_WORD = sizeof(Word) / sizeof(Element), PANEL = TILE_VECTORS * LANES;

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size round_up(Size n, Size unit) { return (n + unit - 1) / unit * unit; }
INLINE Vector splat(float x) { return x - Vector{}; }
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE Integers lane_numbers() {
    Integers numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// The compiler is told never to fuse on its own, so a sum rounds the same way in every tile shape.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__AVX2__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    return a * b + c;
#endif
}

// c + the dot product of two pairs, in each lane.
INLINE Bits splat(Pair x) { return x.bits + Bits{}; }
INLINE Vector multiply_add(Bits a, Bits b, Vector c) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
    c = multiply_add((Vector)(a & 0xffff0000), (Vector)(b & 0xffff0000), c);
    return multiply_add((Vector)(a << 16), (Vector)(b << 16), c);
#endif
}

// Loads and stores take the number of values that remain, and touch no more than those.
template <class V, class T>
INLINE V read_lanes(const T* from, Size count) {
    V lanes = {};
    if (__builtin_expect(count >= LANES, 1)) {
        V whole;
        memcpy(&whole, from, sizeof whole);
        return whole;
    }
    memcpy(&lanes, from, count * sizeof(T));
    return lanes;
}

template <class V, class T>
INLINE void write_lanes(T* to, V lanes, Size count) {
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(to, &lanes, sizeof lanes);
    } else {
        V part = lanes;
        memcpy(to, &part, count * sizeof(T));
    }
}

INLINE Vector load(const float* from, Size count = LANES) { return read_lanes<Vector>(from, count); }
INLINE Vector load(const Bf16* from, Size count = LANES) {
    return (Vector)(__builtin_convertvector(read_lanes<HalfBits>(from, count), Bits) << 16);
}
INLINE Bits load(const Pair* from) { return read_lanes<Bits>(from, LANES); }
INLINE void store(float* to, Vector values, Size count = LANES) { write_lanes(to, values, count); }
INLINE void store(Bf16* to, Vector values, Size count = LANES) {
#ifdef __AVX512BF16__
    write_lanes(to, (HalfBits)_mm512_cvtneps_pbh(values), count);
#else
    Bits bits = (Bits)values, nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    write_lanes(to, __builtin_convertvector((values == values ? nearest_even : bits | 0x400000) >> 16, HalfBits), count);
#endif
}

template <class To, class From>
INLINE void convert(To* to, const From* from, Size count) {
    for (Size i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i), count - i);
}

// As `load`, with -inf in the lanes beyond the end.
template <class T>
INLINE Vector load_scores(const T* from, Size count) {
    if (count >= LANES) return load(from);
    return lane_numbers() < (int32_t)count ? load(from, count) : splat(-INFINITY);
}

INLINE float sum_of(Vector values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

template <class T>
INLINE float largest_of(const T* values, Size count) {
    Vector peaks = splat(-INFINITY);
    for (Size i = 0; i < count; i += LANES) peaks = larger(load_scores(values + i, count - i), peaks);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    return peak;
}

// e^x to fp32 precision, as 2^n times a Taylor polynomial of the rest. Exactly 0 below -80; NaN stays NaN.
INLINE Vector exponential(Vector x) {
    const float rounding = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    Vector bounded = x > 88.f ? splat(88.f) : larger(splat(-80.f), x);
    Vector shifted = multiply_add(bounded, splat(1.44269504f), splat(rounding)), n = shifted - rounding;
    Vector rest = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), bounded));
    Vector sum = splat(1.f / 5040);
    const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
#pragma GCC unroll 7
    for (float coefficient : coefficients) sum = multiply_add(sum, rest, splat(coefficient));
    return x < -80.f ? Vector{} : sum * (Vector)(((Bits)shifted + 127) << 23);
}

INLINE Vector sigmoid(Vector x) { return 1.f / (1.f + exponential(-x)); }

// 1 over the root mean square.
template <class T>
INLINE float inverse_rms(const T* x, Size count, float eps) {
    Vector squares = {};
    for (Size i = 0; i < count; i += LANES) squares = multiply_add(load(x + i, count - i), load(x + i, count - i), squares);
    return 1 / sqrtf(sum_of(squares) / count + eps);
}

template <class To>
INLINE void normalize(To* out, const Element* x, const Element* weight, Size width, float eps) {
    const float scale = inverse_rms(x, width, eps);
    for (Size i = 0; i < width; i += LANES)
        store(out + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
}

// SwiGLU of one row: `width` gates, then as many values.
INLINE void apply_gate(Element* out, const Element* gate_up, Size width) {
    for (Size i = 0; i < width; i += LANES) {
        Vector gate = load(gate_up + i, width - i);
        store(out + i, gate * sigmoid(gate) * load(gate_up + width + i, width - i), width - i);
    }
}

// Rotary embedding of a head's first `rotary_dim` dimensions; the whole head is multiplied by `scale`.
// `rotation` is cosines then sines; direction -1 undoes it.
template <class To, class From>
INLINE void rotate(To* to, const From* from, const float* rotation, Size rotary_dim, Size head_dim, float direction, float scale) {
    for (Size half = rotary_dim / 2, i = 0; i < half; i += LANES) {
        Vector first = load(from + i, half - i), second = load(from + half + i, half - i);
        Vector cos = load(rotation + i, half - i), sin = load(rotation + half + i, half - i) * direction;
        store(to + i, (first * cos - second * sin) * scale, half - i);
        store(to + half + i, (second * cos + first * sin) * scale, half - i);
    }
    for (Size i = rotary_dim; i < head_dim; i += LANES) store(to + i, load(from + i, head_dim - i) * scale, head_dim - i);
}

// Transposes LANES x LANES words. Interleaving the two halves of the rows, log2(LANES) times over, does that.
template <int... LANE>
INLINE void transpose(Bits* rows, std::integer_sequence<int, LANE...>) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Bits mixed[LANES];
#pragma GCC unroll 8
        for (int r = 0; r < LANES / 2; r++) {
            mixed[2 * r] = SHUFFLE(rows[r], rows[r + LANES / 2], (LANE / 2 + LANE % 2 * LANES)...);
            mixed[2 * r + 1] = SHUFFLE(rows[r], rows[r + LANES / 2], ((LANE + LANES) / 2 + LANE % 2 * LANES)...);
        }
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) rows[r] = mixed[r];
    }
}

template <class T>
INLINE void transpose(T* to, Size to_row, const T* from, Size from_row) {
    Bits rows[LANES];
#pragma GCC unroll 16
    for (int r = 0; r < LANES; r++) rows[r] = read_lanes<Bits>(from + r * from_row, LANES);
    transpose(rows, std::make_integer_sequence<int, LANES>());
#pragma GCC unroll 16
    for (int r = 0; r < LANES; r++) write_lanes(to + r * to_row, rows[r], LANES);
}

// Uninitialised, aligned floats that are freed with their scope. glibc's own aligned blocks fragment the heap.
struct Scratch {
    void* block;
    float* values;
    explicit Scratch(Size count) : block(malloc(4 * count + LINE)), values((float*)round_up((Size)block, LINE)) {
        if (!block) abort();
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(block); }
    operator float*() const { return values; }
};

INLINE void prefetch(const void* address) {
    __builtin_prefetch(address, 0, 2);
    asm volatile("");  // or the compiler drops a loop that only prefetches
}

// Asks for rows of memory some lines at a time, so that they arrive while other work goes on.
struct Lookahead {
    const char* row = nullptr;
    Size rows = 0, row_step = 0, bytes = 0, done = 0;

    Lookahead() = default;
    template <class T>
    Lookahead(const T* first, Size rows, Size row_step, Size length)
        : row((const char*)first), rows(rows), row_step(row_step * sizeof(T)), bytes(length * sizeof(T)) {}

    Size lines() const { return rows * (bytes / LINE + 2); }  // at most
    void fetch(Size lines) {
        for (; lines > 0 && rows > 0; lines--) {
            prefetch(row + done);
            if ((done += LINE) >= bytes + (Size)((uintptr_t)row % LINE)) done = 0, row += row_step, rows--;
        }
    }
    void fetch_all() { fetch(lines()); }
};

// Deals out units of work. A thread goes up its own range and then down its neighbour's, until the two meet. So it
// knows which unit comes next and can prefetch for it, and yet a slow core holds nobody up.
class Shares {
    Size units;
    Scratch memory;
    Size* taken(Size thread) const { return (Size*)(memory.values + thread * LINE / 4); }

public:
    explicit Shares(Size units) : units(units), memory(omp_get_max_threads() * LINE / 4) {
        for (Size thread = 0; thread < omp_get_max_threads(); thread++) *taken(thread) = 0;
    }

    // For every thread of one parallel region. Calls work(unit, direction).
    template <class Work>
    void take(Work work) const {
        const Size threads = omp_get_num_threads();
        for (Size direction : {1, -1}) {
            const Size owner = (omp_get_thread_num() + (direction < 0)) % threads;
            const Size begin = units * owner / threads, end = units * (owner + 1) / threads;
            for (Size unit = direction > 0 ? begin : end - 1; __atomic_fetch_add(taken(owner), 1, __ATOMIC_RELAXED) < end - begin; unit += direction)
                work(unit, direction);
        }
    }
};

// C = A B, or C += A B. A may have any strides. Each element is one chain of multiply-adds in the order of the
// inner index, so a row's result does not depend on which other rows are computed with it.
template <class T>
struct Product {
    using Left = std::conditional_t<std::is_same_v<T, Pair>, Pair, float>;
    const Left* a;
    Size a_row, a_inner;
    const T* b;
    Size b_inner;
    float* c;
    Size c_row;
    Size inner;
    bool add = false;
    // Memory to prefetch meanwhile: `ahead_step` bytes for each inner index, and after `ahead_run` of those its next row.
    const char* ahead = nullptr;
    Size ahead_step = 0, ahead_run = INT64_MAX, ahead_row = 0;

    void run(Size rows, Size vectors) const {
        for (Size vector = 0, width; vector < vectors; vector += width) {
            width = vectors - vector == 4 ? 2 : least(vectors - vector, TILE_VECTORS);
            for (Size row = 0; row < rows; row += TILE_ROWS) dispatch(row, vector * LANES, rows - row, width);
        }
    }

    template <int ROWS = TILE_ROWS, int VECTORS = TILE_VECTORS>
    void dispatch(Size row, Size column, Size rows, Size vectors) const {
        if constexpr (ROWS > 1 && VECTORS == TILE_VECTORS)
            if (rows < ROWS) return dispatch<ROWS - 1, VECTORS>(row, column, rows, vectors);
        if constexpr (VECTORS > 1)
            if (vectors < VECTORS) return dispatch<ROWS, VECTORS - 1>(row, column, rows, vectors);
        tile<ROWS, VECTORS>(a + row * a_row, b + column, c + row * c_row + column);
    }

    template <int ROWS, int VECTORS>
    __attribute__((noinline)) void tile(const Left* left, const T* right, float* out) const {
        Vector sums[ROWS][VECTORS];
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 3
            for (int v = 0; v < VECTORS; v++) sums[r][v] = add ? load(out + r * c_row + v * LANES) : Vector{};
        const char* row_ahead = ahead ? ahead : (const char*)right;
        for (Size rest = inner; rest > 0; rest -= ahead_run, row_ahead += ahead_row) {
            const char* next = row_ahead;
            for (Size k = least(rest, ahead_run); k > 0; k--, left += a_inner, right += b_inner, next += ahead_step) {
                decltype(load(right)) columns[VECTORS];
                __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 3
                for (int v = 0; v < VECTORS; v++) columns[v] = load(right + v * LANES);
#pragma GCC unroll 8
                for (int r = 0; r < ROWS; r++) {
                    auto factor = splat(left[r * a_row]);
#pragma GCC unroll 3
                    for (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
                }
            }
        }
        const Size out_row = c_row;
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 3
            for (int v = 0; v < VECTORS; v++) store(out + r * out_row + v * LANES, sums[r][v]);
    }
};
