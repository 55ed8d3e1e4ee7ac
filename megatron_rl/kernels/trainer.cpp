// The trainer's kernels and their gradients; reference.py says what each computes.
#include "vectors.h"

// One side of a product, in any orientation: element (outer, inner) is at outer * outer_step + inner * inner_step.
struct Operand {
    const Element* values;
    Size outer_step, inner_step;

    // All threads copy [outer, inner] into panels of WIDTH outer indices, [panels, words, WIDTH], padded with zeros.
    template <Size WIDTH>
    void pack(Word* panels, Size outer, Size inner) const {
        const Size words = round_up(inner, PER_WORD) / PER_WORD, padded = round_up(outer, WIDTH);
        if (outer_step == 1) {
#pragma omp for
            for (Size start = 0; start < words; start += 8)
                for (Size o = 0; o < padded; o += LANES)
                    for (Size word = start; word < least(start + 8, words); word++) {
                        const Element* from = values + word * PER_WORD * inner_step + o;
                        __builtin_prefetch(from + 8 * PER_WORD * inner_step + o / LANES % PER_WORD * inner_step, 0, 2);
                        Bits bits = o < outer ? (Bits)load(from, outer - o) : Bits{};
                        if (PER_WORD == 2)
                            bits = bits >> 16 | (o < outer && 2 * word + 1 < inner ? (Bits)load(from + inner_step, outer - o) : Bits{});
                        write_lanes(panels + (o / WIDTH * words + word) * WIDTH + o % WIDTH, bits, LANES);
                    }
        } else {
#pragma omp for
            for (Size first = 0; first < padded; first += LANES) {
                Word* to = panels + first / WIDTH * WIDTH * words + first % WIDTH;
                Size word = 0;
                for (; first + LANES <= outer && outer_step % PER_WORD == 0 && word + LANES <= inner / PER_WORD; word += LANES) {
                    const Element* from = values + first * outer_step + word * PER_WORD;
                    for (Size o = LANES; o < 2 * LANES; o++) __builtin_prefetch(from + o * outer_step, 0, 2);
                    transpose(to + word * WIDTH, WIDTH, (const Word*)from, outer_step / PER_WORD);
                }
                for (; word < words; word++) {
                    memset(to + word * WIDTH, 0, LANES * sizeof(Word));
                    for (Size o = 0; o < least(LANES, outer - first); o++)
                        memcpy(to + word * WIDTH + o, values + (first + o) * outer_step + word * PER_WORD, least(PER_WORD, inner - word * PER_WORD) * sizeof(Element));
                }
            }
        }
    }
};

// out = a b, or else totals += a b in fp32. Each of a and b has one step of 1, and `inner` is at most a few thousand.
KERNEL void matmul(Element* out, float* totals, const Element* a, Size a_row, Size a_inner, const Element* b, Size b_inner, Size b_column, Size rows, Size columns, Size inner) {
    constexpr Size PACKED_WORDS = 1 << 20, BAND = 48 * TILE_ROWS;
    const Size words = round_up(inner, PER_WORD) / PER_WORD, block = most(PACKED_WORDS / words / PANEL, 8) * PANEL;
    const bool a_in_place = a_inner == 1 && inner % PER_WORD == 0 && a_row % PER_WORD == 0;
    Scratch a_memory(a_in_place ? 0 : round_up(least(rows, block), LANES) * words), b_memory(round_up(least(columns, block), PANEL) * words);
    Word *a_panels = (Word*)a_memory.values, *b_panels = (Word*)b_memory.values;
#pragma omp parallel
    for (Size left = 0; left < columns; left += block) {
        const Size width = least(block, columns - left);
        Operand{b + left * b_column, b_column, b_inner}.pack<PANEL>(b_panels, width, inner);
        for (Size top = 0; top < rows; top += block) {
            const Size height = least(block, rows - top);
            if (!a_in_place) Operand{a + top * a_row, a_row, a_inner}.pack<LANES>(a_panels, height, inner);
#pragma omp for collapse(2) schedule(dynamic)
            for (Size band = 0; band < height; band += BAND)
                for (Size column = 0; column < width; column += PANEL)
                    for (Size row = band; row < least(band + BAND, height); row += TILE_ROWS) {
                        alignas(64) float sums[TILE_ROWS * PANEL];
                        const Size count = least(TILE_ROWS, height - row), span = least(PANEL, width - column);
                        const Size corner = (top + row) * columns + left + column;
                        for (Size r = 0; r < count; r++)
                            for (Size i = 0; i < span; i += LANES)
                                __builtin_prefetch(totals ? (void*)(totals + corner + r * columns + i) : out + corner + r * columns + i, 1);
                        Product<Word> product{a_panels + row / LANES * LANES * words + row % LANES, 1, LANES, b_panels + column * words, PANEL, sums, PANEL, words};
                        if (a_in_place) product.a = (const Word*)(a + (top + row) * a_row), product.a_row = a_row / PER_WORD, product.a_inner = 1;
                        product.run(count, round_up(span, LANES) / LANES);
                        for (Size r = 0; r < count; r++)
                            for (Size i = 0, at = corner + r * columns; i < span; i += LANES, at += LANES)
                                if (totals) store(totals + at, load(totals + at, span - i) + load(sums + r * PANEL + i), span - i);
                                else store(out + at, load(sums + r * PANEL + i), span - i);
                    }
        }
    }
}

KERNEL void rms_norm(Element* out, const Element* x, const Element* weight, Size rows, Size width, double eps) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) normalize(out + row * width, x + row * width, weight, width, eps);
}

// `of_weight` is [parts, width] and zero: each part sums its own rows, so that the order of additions is fixed.
KERNEL void rms_norm_backward(Element* of_x, float* of_weight, const Element* of_out, const Element* x, const Element* weight, Size rows, Size width, Size parts, double eps) {
#pragma omp parallel for
    for (Size part = 0; part < parts; part++)
        for (Size row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            const Size at = row * width;
            const float scale = inverse_rms(x + at, width, eps);
            Vector dots = {};
            for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES) {
                Vector weighted = load(of_out + at + i, n) * load(x + at + i, n) * scale;
                store(of_weight + part * width + i, load(of_weight + part * width + i, n) + weighted, n);
                dots += weighted * load(weight + i, n);
            }
            const float along = sum_of(dots) * scale / width;
            for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES)
                store(of_x + at + i, (load(of_out + at + i, n) * load(weight + i, n) - load(x + at + i, n) * along) * scale, n);
        }
}

KERNEL void swiglu(Element* out, const Element* gate_up, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) apply_gate(out + row * width, gate_up + 2 * row * width, width);
}

KERNEL void swiglu_backward(Element* of_gate_up, const Element* of_out, const Element* gate_up, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++)
        for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES) {
            const Size at = 2 * row * width + i;
            Vector gate = load(gate_up + at, n), open = sigmoid(gate), incoming = load(of_out + row * width + i, n) * open;
            store(of_gate_up + at, incoming * load(gate_up + at + width, n) * (1.f + gate * (1.f - open)), n);
            store(of_gate_up + at + width, incoming * gate, n);
        }
}

KERNEL void softmax_statistics(float* peaks, float* totals, float* moments, const Element* logits, const float* temperatures, Size rows, Size ids) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        const Element* x = logits + row * ids;
        const float peak = fmaxf(largest_of(x, ids), -1e30f), scale = 1 / temperatures[row];
        double total = 0, moment = 0;
        for (Size start = 0; start < ids; start += 1024) {
            Vector part_total = {}, part_moment = {};
            for (Size i = start; i < least(start + 1024, ids); i += LANES) {
                Vector score = larger(splat(-100.f), (load_scores(x + i, ids - i) - peak) * scale), weight = exponential(score);
                part_total += weight, part_moment += weight * score;
            }
            total += sum_of(part_total), moment += sum_of(part_moment);
        }
        peaks[row] = peak * scale, totals[row] = total, moments[row] = moment;
    }
}

KERNEL void softmax_gradient(Element* logits, const float* temperatures, const float* normalizers, const float* pulls, const float* spreads, const int64_t* first_terms, const int64_t* columns, const float* pushes, Size rows, Size ids) {
#pragma omp parallel
    {
        Scratch gradient(round_up(ids, LANES));
#pragma omp for
        for (Size row = 0; row < rows; row++) {
            Element* x = logits + row * ids;
            const Vector scale = splat(1 / temperatures[row]), shift = splat(-normalizers[row]);
            for (Size i = 0; i < ids; i += LANES) {
                Vector log_prob = larger(splat(-100.f), multiply_add(load_scores(x + i, ids - i), scale, shift));
                store(gradient + i, -exponential(log_prob) * (pulls[row] + spreads[row] * log_prob));
            }
            for (Size term = first_terms[row]; term < first_terms[row + 1]; term++) gradient[columns[term]] += pushes[term];
            convert(x, gradient.values, ids);
        }
    }
}

// Tree attention works on tiles of queries, one query to a lane, against runs of the keys that any of them sees.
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
            write_lanes((Word*)to + row / PER_WORD * width + i, to_words(load(from + at), row + 1 < count ? load(from + at + width) : Vector{}), LANES);
    return (const Word*)to;
}

// The factors of its products are rounded to Element, as in FlashAttention; sums and the softmax are fp32.
struct Tree {
    const int64_t* ends;
    const float* rotations;
    Size nodes, borrowed, heads, kv_heads, head_dim, width;  // the first `borrowed` nodes have no queries
    float scale;
    Scratch key_memory, value_memory, word_memory;
    Element *keys, *values;  // [kv_heads, nodes, width], the keys rotated
    Word* weighted;          // the keys or the values again, each node's in words with the next node's

    Tree(const Element* key, const Element* value, const float* rotations, const int64_t* ends, Size nodes, Size borrowed, Size heads, Size kv_heads, Size head_dim, bool weights_keys)
        : ends(ends), rotations(rotations), nodes(nodes), borrowed(borrowed), heads(heads), kv_heads(kv_heads), head_dim(head_dim),
          width(round_up(head_dim, LANES)), scale(1 / sqrtf(head_dim)), key_memory(kv_heads * nodes * width),
          value_memory(kv_heads * nodes * width), word_memory(kv_heads * nodes * width), keys((Element*)key_memory.values),
          values((Element*)value_memory.values), weighted((Word*)word_memory.values) {
#pragma omp parallel
        {
#pragma omp for
            for (Size node = 0; node < nodes; node++)
                for (Size head = 0; head < kv_heads; head++) {
                    const Size from = (node * kv_heads + head) * head_dim, to = (head * nodes + node) * width;
                    rotate(keys + to, key + from, rotations + node * head_dim, head_dim, 1, 1);
                    memcpy(values + to, value + from, head_dim * sizeof(Element));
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

    Size tiles() const { return round_up(nodes - borrowed, QUERIES) / QUERIES; }
    Size query_at(Size node, Size head) const { return ((node - borrowed) * heads + head) * head_dim; }
    Size kv_head(Size head) const { return head / (heads / kv_heads); }

    // Calls visit(first key, count) for the nodes that the tile sees, stepping over every other subtree whole.
    template <class Visit>
    void for_visible_runs(Size first_query, Visit visit) const {
        const Size stop = least(first_query + QUERIES, nodes);
        for (Size key = 0; key < stop;) {
            const Size first = key;
            while (key < stop && key - first < KEYS && ends[key] > first_query) key++;
            if (key > first) visit(first, key - first);
            else key = ends[key];
        }
    }

    Vector masked(Vector scores, Size key, Size first_query) const {
        const Integers queries = lane_numbers() + (int32_t)first_query;
        return (queries >= (int32_t)key) & (queries < (int32_t)ends[key]) ? scores : splat(-INFINITY);
    }

    // One head of a tile, as rows [QUERIES, width] and as columns [width, QUERIES], in words; zero beyond the last node.
    void gather(float* rows, float* columns, const Element* from, Size head, Size first, bool is_query) const {
        memset(rows, 0, QUERIES * width * sizeof(float));
        for (Size node = first; node < least(first + QUERIES, nodes); node++) {
            const Element* in = from + query_at(node, head);
            if (is_query) rotate(rows + (node - first) * width, in, rotations + node * head_dim, head_dim, 1, scale);
            else convert(rows + (node - first) * width, in, head_dim);
        }
        for (Size d = 0; d < width; d += LANES)
            for (Size q = 0; q < QUERIES; q += LANES) transpose(columns + d * QUERIES + q, QUERIES, rows + q * width + d, width);
        rows_to_words(rows, rows, QUERIES, width), rows_to_words(columns, columns, head_dim, QUERIES);
    }

    void to_rows(float* rows, const float* columns) const {
        for (Size d = 0; d < width; d += LANES)
            for (Size q = 0; q < QUERIES; q += LANES) transpose(rows + q * width + d, width, columns + d * QUERIES + q, QUERIES);
    }

    // out[key][query] = rows[key] . columns[query]
    void dot(float* out, const Element* rows, Size count, const float* columns) const {
        Product<Word>{(const Word*)rows, width / PER_WORD, 1, (const Word*)columns, QUERIES, out, QUERIES, head_dim / PER_WORD}.run(count, QUERY_VECTORS);
    }
    // columns[query] += the sum over keys of weights[key][query] * weighted[first + key]. It overwrites the weights.
    void add_to_queries(float* columns, float* weights, Size first, Size count) const {
        const Word* words = rows_to_words(weights, weights, count, QUERIES);
        Product<Word>{weighted + first * width, 1, PER_WORD * width, words, QUERIES, columns, QUERIES, round_up(count, PER_WORD) / PER_WORD, true}.run(head_dim, QUERY_VECTORS);
    }
    // out[key] += the sum over queries of weights[key][query] * rows[query]
    void add_to_keys(float* out, const float* weights, Size count, const float* rows) const {
        alignas(64) Element rounded[KEYS * QUERIES];
        convert(rounded, weights, count * QUERIES);
        Product<Word>{(const Word*)rounded, QUERIES / PER_WORD, 1, (const Word*)rows, width, out, width, QUERIES / PER_WORD, true}.run(count, width / LANES);
    }
};

// `normalizers` is [heads, nodes]: the log-sum-exp of each query's scores.
KERNEL void tree_attention(Element* out, float* normalizers, const Element* query, const Element* key, const Element* value, const float* rotations, const int64_t* ends, Size nodes, Size borrowed, Size heads, Size kv_heads, Size head_dim) {
    const Tree tree(key, value, rotations, ends, nodes, borrowed, heads, kv_heads, head_dim, false);
#pragma omp parallel
    {
        Scratch rows(QUERIES * tree.width), queries(tree.width * QUERIES), sums(tree.width * QUERIES), scores(KEYS * QUERIES);
#pragma omp for collapse(2) schedule(dynamic, 4)
        for (Size head = 0; head < heads; head++)
            for (Size first = borrowed; first < nodes; first += QUERIES) {
                const Size base = tree.kv_head(head) * nodes;
                Vector peaks[QUERY_VECTORS], totals[QUERY_VECTORS] = {};
                for (Vector& peak : peaks) peak = splat(-1e30f);
                tree.gather(rows, queries, query, head, first, true);
                memset(sums, 0, head_dim * QUERIES * sizeof(float));
                tree.for_visible_runs(first, [&](Size start, Size count) {
                    tree.dot(scores, tree.keys + (base + start) * tree.width, count, queries);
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
                            Vector weight = exponential(load(column + k * QUERIES) - peak);
                            store(column + k * QUERIES, weight);
                            total += weight;
                        }
                        for (float* sum = sums + v * LANES; sum < sums + head_dim * QUERIES; sum += QUERIES) store(sum, load(sum) * shrink);
                        peaks[v] = peak, totals[v] = total;
                    }
                    tree.add_to_queries(sums, scores, base + start, count);
                });
                tree.to_rows(rows, sums);
                for (Size q = 0; q < least(QUERIES, nodes - first); q++) {
                    const float total = totals[q / LANES][q % LANES], inverse = 1 / total;
                    for (Size d = 0; d < head_dim; d += LANES)
                        store(out + tree.query_at(first + q, head) + d, load(rows + q * tree.width + d) * inverse, head_dim - d);
                    normalizers[head * nodes + first + q] = peaks[q / LANES][q % LANES] + logf(total);
                }
            }
    }
}

KERNEL void tree_attention_backward(Element* of_query, Element* of_key, Element* of_value, const Element* of_out, const Element* out, const float* normalizers, const Element* query, const Element* key, const Element* value, const float* rotations, const int64_t* ends, Size nodes, Size borrowed, Size heads, Size kv_heads, Size head_dim) {
    const Tree tree(key, value, rotations, ends, nodes, borrowed, heads, kv_heads, head_dim, true);
    const Size width = tree.width, tasks = heads * tree.tiles(), threads = least(omp_get_max_threads(), tasks);
    // Each thread takes a fixed run of (head, tile) pairs, and sums for the keys and values in a buffer of its own.
    struct Share {
        Size first_kv_head, last_kv_head;
        float* sums;  // [its kv heads, 2, nodes, width]
    };
    Share* shares = (Share*)alloca(threads * sizeof(Share));
#pragma omp parallel for
    for (Size thread = 0; thread < threads; thread++) {
        const Size begin = tasks * thread / threads, end = tasks * (thread + 1) / threads;
        Share& share = shares[thread] = {tree.kv_head(begin / tree.tiles()), tree.kv_head((end - 1) / tree.tiles()), nullptr};
        share.sums = (float*)calloc((share.last_kv_head - share.first_kv_head + 1) * 2 * nodes * width, sizeof(float));
        if (!share.sums) abort();
        Scratch query_rows(QUERIES * width), queries(width * QUERIES), incoming_rows(QUERIES * width), incoming(width * QUERIES);
        Scratch sums(width * QUERIES), weights(KEYS * QUERIES), slopes(KEYS * QUERIES), normalizer(QUERIES), along(QUERIES);
        for (Size task = begin; task < end; task++) {
            const Size head = task / tree.tiles(), first = borrowed + task % tree.tiles() * QUERIES, base = tree.kv_head(head) * nodes;
            float* of_keys = share.sums + (tree.kv_head(head) - share.first_kv_head) * 2 * nodes * width;
            tree.gather(query_rows, queries, query, head, first, true);
            tree.gather(incoming_rows, incoming, of_out, head, first, false);
            for (Size q = 0; q < QUERIES; q++) {
                Vector dots = {};
                for (Size d = 0; d < head_dim && first + q < nodes; d += LANES)
                    dots += load(of_out + tree.query_at(first + q, head) + d, head_dim - d) * load(out + tree.query_at(first + q, head) + d, head_dim - d);
                along[q] = sum_of(dots), normalizer[q] = first + q < nodes ? normalizers[head * nodes + first + q] : 0;
            }
            memset(sums, 0, head_dim * QUERIES * sizeof(float));
            tree.for_visible_runs(first, [&](Size start, Size count) {
                tree.dot(weights, tree.keys + (base + start) * width, count, queries);
                tree.dot(slopes, tree.values + (base + start) * width, count, incoming);
                for (Size k = 0; k < count; k++)
                    for (Size q = 0, at = k * QUERIES; q < QUERIES; q += LANES, at += LANES) {
                        Vector weight = exponential(tree.masked(load(weights + at), start + k, first + q) - load(normalizer + q));
                        store(weights + at, weight);
                        store(slopes + at, weight * (load(slopes + at) - load(along + q)));
                    }
                tree.add_to_keys(of_keys + start * width, slopes, count, query_rows);
                tree.add_to_keys(of_keys + (nodes + start) * width, weights, count, incoming_rows);
                tree.add_to_queries(sums, slopes, base + start, count);
            });
            tree.to_rows(query_rows, sums);
            for (Size node = first; node < least(first + QUERIES, nodes); node++)
                rotate(of_query + tree.query_at(node, head), query_rows + (node - first) * width, rotations + node * head_dim, head_dim, -1, tree.scale);
        }
    }
#pragma omp parallel
    {
        Scratch total(2 * width);
#pragma omp for
        for (Size node = 0; node < nodes; node++)
            for (Size head = 0; head < kv_heads; head++) {
                memset(total, 0, 2 * width * sizeof(float));
                for (const Share* share = shares; share < shares + threads; share++)
                    for (Size half = 0; half < 2 && share->first_kv_head <= head && head <= share->last_kv_head; half++) {
                        const float* part = share->sums + (((head - share->first_kv_head) * 2 + half) * nodes + node) * width;
                        for (Size d = 0; d < width; d += LANES) store(total + half * width + d, load(total + half * width + d) + load(part + d));
                    }
                const Size at = (node * kv_heads + head) * head_dim;
                rotate(of_key + at, total.values, rotations + node * head_dim, head_dim, -1, 1);
                convert(of_value + at, total + width, head_dim);
            }
    }
    for (Size thread = 0; thread < threads; thread++) free(shares[thread].sums);
}
