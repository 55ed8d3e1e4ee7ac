// The register-tiled product behind every matrix product and attention, and how threads are kept fed with it.
#pragma once

#include "native/vectors.h"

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
            for (Size unit = direction > 0 ? begin : end - 1;
                 __atomic_fetch_add(taken(owner), 1, __ATOMIC_RELAXED) < end - begin; unit += direction)
                work(unit, direction);
        }
    }
};

// C = A B, or C += A B. A may have any strides. Each element is one chain of multiply-adds in the order of the
// inner index, so a row's result does not depend on which other rows are computed with it.
template <class T, bool PREFETCHES_NEXT_B = false>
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
    // Memory to prefetch meanwhile: `ahead_step` bytes for each inner index, and after `ahead_run` of those its next
    // row.
    const char* ahead = nullptr;
    Size ahead_step = 0, ahead_run = INT64_MAX, ahead_row = 0;
    // With PREFETCHES_NEXT_B it prefetches, in place of that, what lies this many elements after each line of B.
    Size to_next_b = 0;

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
                if (!PREFETCHES_NEXT_B) __builtin_prefetch(next, 0, 2);
#pragma GCC unroll 3
                for (int v = 0; v < VECTORS; v++) {
                    if (PREFETCHES_NEXT_B && v * LANES * sizeof(T) % LINE == 0)
                        __builtin_prefetch(right + v * LANES + to_next_b, 0, 2);
                    columns[v] = load(right + v * LANES);
                }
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
