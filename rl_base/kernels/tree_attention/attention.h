// QK-norm, RoPE and attention over a prefix tree, straight from the QKV projection's output.
#pragma once

#include "native/tiles.h"
#include "norm/norm.h"
#include "rope/rotate.h"

// It works on tiles of queries, one query to a lane, against runs of the keys that any of them sees.
constexpr Size QUERY_VECTORS = LANES == 16 ? 2 : 3, QUERIES = QUERY_VECTORS * LANES, KEYS = 96;

// Rounds to words. In bf16 a word holds a lane of both vectors, and in fp32 that of the first.
INLINE Bits to_words(Vector first, Vector second) {
    if (PER_WORD == 1) return (Bits)first;
    Element rounded[2 * LANES];
    store(rounded, first), store(rounded + LANES, second);
    return (Bits)load(rounded) >> 16 | (Bits)load(rounded + LANES);
}

// Makes [count, width] the right factor of a product whose inner index is the row. `to` may be `from`.
INLINE const Word* rows_to_words(void* to, const float* from, Size count, Size width) {
    for (Size row = 0; row < count; row += PER_WORD)
        for (Size i = 0, at = row * width; i < width; i += LANES, at += LANES)
            write_lanes((Word*)to + row / PER_WORD * width + i,
                        to_words(load(from + at), row + 1 < count ? load(from + at + width) : Vector{}), LANES);
    return (const Word*)to;
}

// What a task will write and the next will read. It is fetched a line at a time, since a burst stalls the arithmetic.
template <int COUNT>
struct LinesAhead {
    Lookahead parts[COUNT];
    int part = 0;

    void fetch() {
        if (part == COUNT) return;
        parts[part].fetch(1);
        if (!parts[part].rows) part++;
    }
};

// The factors of its products are rounded to Element, as in FlashAttention; sums and the softmax are fp32.
struct Tree {
    enum Kind { QUERY, KEY };
    const Element *qkv, *qk_norm;
    const int64_t *ends, *positions;  // the positions are there only with a window
    const float* rotations;
    Size window, nodes, prefix;  // the first `prefix` nodes have no queries
    Size heads, kv_heads, head_dim, rotary_dim, width;
    float scale, eps, norm_offset;
    Scratch key_memory, value_memory, word_memory;
    Element *keys, *values;  // [kv_heads, nodes, width], the keys rotated
    Word* weighted;          // the keys or the values again, each node's in words with the next node's

    Tree(const Element* qkv, const Element* prefix_kv, const Element* qk_norm, const float* rotations,
         const int64_t* ends, const int64_t* positions, float eps, float norm_offset, float scale, Size window,
         Size nodes, Size prefix, Size heads, Size kv_heads, Size head_dim, Size rotary_dim, bool weights_keys)
        : qkv(qkv),
          qk_norm(qk_norm),
          ends(ends),
          positions(positions),
          rotations(rotations),
          window(window),
          nodes(nodes),
          prefix(prefix),
          heads(heads),
          kv_heads(kv_heads),
          head_dim(head_dim),
          rotary_dim(rotary_dim),
          width(round_up(head_dim, LANES)),
          scale(scale ? scale : 1 / sqrtf(head_dim)),
          eps(eps),
          norm_offset(norm_offset),
          key_memory(kv_heads * nodes * width),
          value_memory(kv_heads * nodes * width),
          word_memory(kv_heads * nodes * width),
          keys((Element*)key_memory.values),
          values((Element*)value_memory.values),
          weighted((Word*)word_memory.values) {
#pragma omp parallel
        {
#pragma omp for
            for (Size node = 0; node < nodes; node++)
                for (Size head = 0; head < kv_heads; head++) {
                    const Element* key = key_in(qkv, prefix_kv, node, head);
                    const Size to = (head * nodes + node) * width;
                    prepare(keys + to, key, KEY, node);
                    memcpy(values + to, key + head_dim, head_dim * sizeof(Element));
                }
#pragma omp for
            for (Size row = 0; row < kv_heads * nodes; row++)
                for (Size d = 0; d < head_dim; d += LANES) {
                    const Element* from = (weights_keys ? keys : values) + row * width + d;
                    const Vector next = row + 1 < kv_heads * nodes ? load(from + width, head_dim - d) : Vector{};
                    write_lanes(weighted + row * width + d, to_words(load(from, head_dim - d), next), LANES);
                }
        }
    }

    Size tiles() const { return round_up(nodes - prefix, QUERIES) / QUERIES; }
    // A task is one head of one tile. Those that read the same keys and values follow each other.
    Size head_of(Size task) const { return task / (tiles() * group()) * group() + task % group(); }
    Size first_of(Size task) const { return prefix + task / group() % tiles() * QUERIES; }
    Size group() const { return heads / kv_heads; }
    Size kv_head(Size head) const { return head / group(); }
    Size output_at(Size node, Size head) const { return ((node - prefix) * heads + head) * head_dim; }
    Size query_at(Size node, Size head) const {
        return ((node - prefix) * (heads + 2 * kv_heads) + head + 2 * kv_head(head)) * head_dim;
    }

    // Where a task's head is, among the projections or else among the outputs.
    Lookahead rows_of(const Element* values, Size task, bool is_query) const {
        const Size first = first_of(task), head = head_of(task);
        return Lookahead(values + (is_query ? query_at(first, head) : output_at(first, head)),
                         least(QUERIES, nodes - first), (is_query ? heads + 2 * kv_heads : heads) * head_dim, head_dim);
    }

    // A node's key, or its gradient. The value follows it.
    template <class T>
    T* key_in(T* own, T* prefix_kv, Size node, Size head) const {
        if (node < prefix) return prefix_kv + (node * kv_heads + head) * 2 * head_dim;
        return own + (((node - prefix) * kv_heads + head + 1) * (heads / kv_heads + 2) - 2) * head_dim;
    }

    // Norms and rotates a head, and scales it if it is a query.
    template <class To>
    void prepare(To* to, const Element* head, Kind kind, Size node) const {
        const float *rotation = rotations + node * rotary_dim, factor = kind == QUERY ? scale : 1;
        if (!qk_norm) return rotate(to, head, rotation, rotary_dim, head_dim, 1, factor);
        float normed[width];
        normalize(normed, head, qk_norm + kind * head_dim, head_dim, eps, norm_offset);
        rotate(to, normed, rotation, rotary_dim, head_dim, 1, factor);
    }

    // It overwrites `grad_prepared`, and adds to `grad_norm`, which is [2, width].
    void prepare_backward(Element* grad_head, float* grad_norm, float* grad_prepared, const Element* head, Kind kind,
                          Size node) const {
        const float *rotation = rotations + node * rotary_dim, factor = kind == QUERY ? scale : 1;
        if (!qk_norm) return rotate(grad_head, grad_prepared, rotation, rotary_dim, head_dim, -1, factor);
        rotate(grad_prepared, grad_prepared, rotation, rotary_dim, head_dim, -1, factor);
        normalize_backward(grad_head, grad_norm + kind * width, grad_prepared, head, qk_norm + kind * head_dim,
                           head_dim, eps, norm_offset);
    }

    // Calls visit(first key, count) for the nodes that the tile sees, stepping over every other subtree whole,
    // and over the ancestors that are out of its windows.
    template <class Visit>
    void for_visible_runs(Size first_query, Visit visit) const {
        const Size stop = least(first_query + QUERIES, nodes);
        Size shallowest[QUERIES];  // the least position of the tile's queries up to each
        for (Size q = 0; positions && q < stop - first_query; q++)
            shallowest[q] = least(positions[first_query + q], q ? shallowest[q - 1] : INT64_MAX);
        // If positive, that many nodes from `key` on are unseen. A position grows by at most 1 from node to node.
        const auto unseen = [&](Size key) -> Size {
            if (ends[key] <= first_query) return ends[key] - key;
            if (!positions || key >= first_query) return 0;
            return shallowest[least(ends[key], stop) - first_query - 1] - positions[key] - window + 1;
        };
        for (Size key = 0; key < stop;) {
            const Size first = key;
            while (key < stop && key - first < KEYS && unseen(key) <= 0) key++;
            if (key > first) visit(first, key - first);
            else key += unseen(key);
        }
    }

    // Of [count, QUERIES] scores, hides those whose key is out of the query's window.
    void apply_window(float* scores, Size first_key, Size count, Size first_query) const {
        for (Size q = 0; positions && q < QUERIES; q += LANES) {
            Integers earliest;  // position that each query sees
            for (Size lane = 0; lane < LANES; lane++)
                earliest[lane] = most(positions[least(first_query + q + lane, nodes - 1)] - window + 1, 0);
            for (Size k = 0, at = q; k < count; k++, at += QUERIES)
                store(scores + at, earliest > (int32_t)positions[first_key + k] ? splat(-INFINITY) : load(scores + at));
        }
    }

    Vector masked(Vector scores, Size key, Size first_query) const {
        const Integers queries = lane_numbers() + (int32_t)first_query;
        return (queries >= (int32_t)key) & (queries < (int32_t)ends[key]) ? scores : splat(-INFINITY);
    }

    // One head of a tile, as rows [QUERIES, width] and as columns [width, QUERIES], in words; zero beyond the last
    // node.
    void gather(float* rows, float* columns, const Element* from, Size head, Size first, bool is_query) const {
        memset(rows, 0, QUERIES * width * sizeof(float));
        const Size stride = (is_query ? heads + 2 * kv_heads : heads) * head_dim;
        const Element* in = from + (is_query ? query_at(first, head) : output_at(first, head));
        for (Size node = first; node < least(first + QUERIES, nodes); node++, in += stride) {
            if (is_query) prepare(rows + (node - first) * width, in, QUERY, node);
            else convert(rows + (node - first) * width, in, head_dim);
        }
        for (Size d = 0; d < width; d += LANES)
            for (Size q = 0; q < QUERIES; q += LANES)
                transpose(columns + d * QUERIES + q, QUERIES, rows + q * width + d, width);
        rows_to_words(rows, rows, QUERIES, width), rows_to_words(columns, columns, head_dim, QUERIES);
    }

    void to_rows(float* rows, const float* columns) const {
        for (Size d = 0; d < width; d += LANES)
            for (Size q = 0; q < QUERIES; q += LANES)
                transpose(rows + q * width + d, width, columns + d * QUERIES + q, QUERIES);
    }

    // out[key][query] = rows[key] . columns[query]
    void dot(float* out, const Element* rows, Size count, const float* columns) const {
        Product<Word>{(const Word*)rows, width / PER_WORD,   1, (const Word*)columns, QUERIES, out,
                      QUERIES,           head_dim / PER_WORD}
            .run(count, QUERY_VECTORS);
    }
    // columns[query] += the sum over keys of weights[key][query] * weighted[first + key]. It overwrites the weights.
    void add_to_queries(float* columns, float* weights, Size first, Size count) const {
        const Word* words = rows_to_words(weights, weights, count, QUERIES);
        Product<Word>{weighted + first * width,
                      1,
                      PER_WORD * width,
                      words,
                      QUERIES,
                      columns,
                      QUERIES,
                      round_up(count, PER_WORD) / PER_WORD,
                      true}
            .run(head_dim, QUERY_VECTORS);
    }
    // out[key] += the sum over queries of weights[key][query] * rows[query]
    void add_to_keys(float* out, const float* weights, Size count, const float* rows) const {
        alignas(64) Element rounded[KEYS * QUERIES];
        convert(rounded, weights, count * QUERIES);
        Product<Word>{
            (const Word*)rounded, QUERIES / PER_WORD, 1, (const Word*)rows, width, out, width, QUERIES / PER_WORD, true}
            .run(count, width / LANES);
    }
};

// `normalizers` is [heads, own nodes]: the log-sum-exp of each query's scores and sink. A scale of 0 is the usual one.
TRAINER_KERNEL void tree_attention(Element* out, float* normalizers, OPTIONAL const Element* sinks, const Element* qkv,
                                   const Element* prefix_kv, OPTIONAL const Element* qk_norm, const float* rotations,
                                   const int64_t* ends, OPTIONAL const int64_t* positions, double eps,
                                   double norm_offset, double scale, Size window, Size nodes, Size prefix, Size heads,
                                   Size kv_heads, Size head_dim, Size rotary_dim) {
    const Tree tree(qkv, prefix_kv, qk_norm, rotations, ends, positions, eps, norm_offset, scale, window, nodes, prefix,
                    heads, kv_heads, head_dim, rotary_dim, false);
    const Size tasks = heads * tree.tiles();
    const Shares shares(tasks);
#pragma omp parallel
    {
        Scratch rows(QUERIES * tree.width), queries(tree.width * QUERIES), sums(tree.width * QUERIES),
            scores(KEYS * QUERIES);
        shares.take([&](Size task, Size direction) {
            const Size head = tree.head_of(task), first = tree.first_of(task), base = tree.kv_head(head) * nodes;
            const Size later = (task + direction + tasks) % tasks;
            LinesAhead<2> next{{tree.rows_of(out, task, false), tree.rows_of(qkv, later, true)}};
            Vector peaks[QUERY_VECTORS], totals[QUERY_VECTORS];
            for (Vector& peak : peaks) peak = splat(sinks ? load(sinks + head, 1)[0] : -1e30f);
            for (Vector& total : totals) total = splat(sinks ? 1.f : 0.f);
            tree.gather(rows, queries, qkv, head, first, true);
            memset(sums, 0, head_dim * QUERIES * sizeof(float));
            tree.for_visible_runs(first, [&](Size start, Size count) {
                tree.dot(scores, tree.keys + (base + start) * tree.width, count, queries);
                tree.apply_window(scores, start, count, first);
                for (Size v = 0; v < QUERY_VECTORS; v++) {
                    float* column = scores + v * LANES;
                    Vector peak = peaks[v];
                    for (Size k = 0; k < count; k++) {
                        Vector score = tree.masked(load(column + k * QUERIES), start + k, first + v * LANES);
                        store(column + k * QUERIES, score);
                        peak = larger(score, peak);
                    }
                    Vector shrink = exponential(peaks[v] - peak), total = totals[v] * shrink;
                    for (Size k = 0; k < count; k++) {
                        next.fetch();
                        Vector weight = exponential(load(column + k * QUERIES) - peak);
                        store(column + k * QUERIES, weight);
                        total += weight;
                    }
                    for (float* sum = sums + v * LANES; sum < sums + head_dim * QUERIES; sum += QUERIES)
                        store(sum, load(sum) * shrink);
                    peaks[v] = peak, totals[v] = total;
                }
                tree.add_to_queries(sums, scores, base + start, count);
            });
            tree.to_rows(rows, sums);
            for (Size q = 0; q < least(QUERIES, nodes - first); q++) {
                const float total = totals[q / LANES][q % LANES], inverse = 1 / total;
                for (Size d = 0; d < head_dim; d += LANES)
                    store(out + tree.output_at(first + q, head) + d, load(rows + q * tree.width + d) * inverse,
                          head_dim - d);
                normalizers[head * (nodes - prefix) + first - prefix + q] =
                    peaks[q / LANES][q % LANES] + logf(total);
            }
        });
    }
}

// `deltas` is laid out as `normalizers`, and gets each output's dot product with its gradient.
TRAINER_KERNEL void tree_attention_backward(Element* grad_qkv, Element* grad_prefix_kv, OPTIONAL Element* grad_qk_norm,
                                            float* deltas, const Element* grad_out, const Element* out,
                                            const float* normalizers, const Element* qkv, const Element* prefix_kv,
                                            OPTIONAL const Element* qk_norm, const float* rotations,
                                            const int64_t* ends, OPTIONAL const int64_t* positions, double eps,
                                            double norm_offset, double scale, Size window, Size nodes, Size prefix,
                                            Size heads, Size kv_heads, Size head_dim, Size rotary_dim) {
    const Tree tree(qkv, prefix_kv, qk_norm, rotations, ends, positions, eps, norm_offset, scale, window, nodes, prefix,
                    heads, kv_heads, head_dim, rotary_dim, true);
    const Size width = tree.width, tasks = heads * tree.tiles(), threads = least(omp_get_max_threads(), tasks);
    // Each thread takes a fixed run of (head, tile) pairs, and sums for the keys and values in a buffer of its own.
    struct Share {
        Size first_kv_head, last_kv_head;
        float* sums;  // [its kv heads, 2, nodes, width]
    };
    Share* shares = (Share*)alloca(threads * sizeof(Share));
    Scratch grad_norms(threads * 2 * width);  // likewise a sum for each thread
    memset(grad_norms, 0, threads * 2 * width * sizeof(float));
#pragma omp parallel for
    for (Size thread = 0; thread < threads; thread++) {
        const Size begin = tasks * thread / threads, end = tasks * (thread + 1) / threads;
        Share& share =
            shares[thread] = {tree.kv_head(tree.head_of(begin)), tree.kv_head(tree.head_of(end - 1)), nullptr};
        share.sums = (float*)calloc((share.last_kv_head - share.first_kv_head + 1) * 2 * nodes * width, sizeof(float));
        if (!share.sums) abort();
        Scratch query_rows(QUERIES * width), queries(width * QUERIES), grad_rows(QUERIES * width),
            grad_columns(width * QUERIES);
        Scratch sums(width * QUERIES), weights(KEYS * QUERIES), grad_scores(KEYS * QUERIES), normalizer(QUERIES),
            delta(QUERIES);
        for (Size task = begin; task < end; task++) {
            const Size head = tree.head_of(task), first = tree.first_of(task), base = tree.kv_head(head) * nodes;
            float* grad_keys = share.sums + (tree.kv_head(head) - share.first_kv_head) * 2 * nodes * width;
            tree.gather(query_rows, queries, qkv, head, first, true);
            tree.gather(grad_rows, grad_columns, grad_out, head, first, false);
            for (Size q = 0; q < QUERIES; q++) {
                Vector dots = {};
                for (Size d = 0; d < head_dim && first + q < nodes; d += LANES)
                    dots += load(grad_out + tree.output_at(first + q, head) + d, head_dim - d) *
                            load(out + tree.output_at(first + q, head) + d, head_dim - d);
                delta[q] = sum_of(dots),
                normalizer[q] = first + q < nodes ? normalizers[head * (nodes - prefix) + first - prefix + q] : 0;
            }
            convert(deltas + head * (nodes - prefix) + first - prefix, delta.values, least(QUERIES, nodes - first));
            memset(sums, 0, head_dim * QUERIES * sizeof(float));
            const Size later = least(task + 1, end - 1);
            LinesAhead<4> next{{tree.rows_of(grad_qkv, task, true), tree.rows_of(qkv, later, true),
                                tree.rows_of(grad_out, later, false), tree.rows_of(out, later, false)}};
            tree.for_visible_runs(first, [&](Size start, Size count) {
                tree.dot(weights, tree.keys + (base + start) * width, count, queries);
                tree.apply_window(weights, start, count, first);
                tree.dot(grad_scores, tree.values + (base + start) * width, count, grad_columns);
                for (Size k = 0; k < count; k++)
                    for (Size q = 0, at = k * QUERIES; q < QUERIES; q += LANES, at += LANES) {
                        next.fetch();
                        Vector weight =
                            exponential(tree.masked(load(weights + at), start + k, first + q) - load(normalizer + q));
                        store(weights + at, weight);
                        store(grad_scores + at, weight * (load(grad_scores + at) - load(delta + q)));
                    }
                tree.add_to_keys(grad_keys + start * width, grad_scores, count, query_rows);
                tree.add_to_keys(grad_keys + (nodes + start) * width, weights, count, grad_rows);
                tree.add_to_queries(sums, grad_scores, base + start, count);
            });
            tree.to_rows(query_rows, sums);
            for (Size node = first; node < least(first + QUERIES, nodes); node++) {
                const Size at = tree.query_at(node, head);
                tree.prepare_backward(grad_qkv + at, grad_norms + thread * 2 * width,
                                      query_rows + (node - first) * width, qkv + at, Tree::QUERY, node);
            }
        }
    }
#pragma omp parallel for
    for (Size thread = 0; thread < threads; thread++) {
        Scratch total(2 * width);
        for (Size node = nodes * thread / threads; node < nodes * (thread + 1) / threads; node++)
            for (Size head = 0; head < kv_heads; head++) {
                memset(total, 0, 2 * width * sizeof(float));
                for (const Share* share = shares; share < shares + threads; share++)
                    for (Size half = 0; half < 2 && share->first_kv_head <= head && head <= share->last_kv_head;
                         half++) {
                        const float* part =
                            share->sums + (((head - share->first_kv_head) * 2 + half) * nodes + node) * width;
                        for (Size d = 0; d < width; d += LANES)
                            store(total + half * width + d, load(total + half * width + d) + load(part + d));
                    }
                Element* grad_key = tree.key_in(grad_qkv, grad_prefix_kv, node, head);
                tree.prepare_backward(grad_key, grad_norms + thread * 2 * width, total,
                                      tree.key_in(qkv, prefix_kv, node, head), Tree::KEY, node);
                convert(grad_key + head_dim, total + width, head_dim);
            }
    }
    for (Size i = 2 * width; i < threads * 2 * width; i++) grad_norms[i % (2 * width)] += grad_norms[i];
    for (Size kind = 0; kind < 2 && qk_norm; kind++)
        convert(grad_qk_norm + kind * head_dim, grad_norms + kind * width, head_dim);
    for (Size thread = 0; thread < threads; thread++) free(shares[thread].sums);
}
