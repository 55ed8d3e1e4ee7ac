// The trainer's kernels and their gradients; reference.py says what each computes.
#include "vectors.h"

// A large product goes by strips of the right factor. A thread packs one into its L2 cache and runs the left factor
// past it, GROUP rows at a time, while the next strip arrives from memory.
constexpr Size STRIP = 2 * PANEL, GROUP = 16, GROUPS_IN_UNIT = 4, ROWS_AHEAD = TILE_ROWS * PANEL / STRIP;
constexpr Size MOST_WORDS = 1280;     // of the inner index at once: a strip fills half of that cache
constexpr Size LEFT_WORDS = 3 << 19;  // of the left factor at once, which stays in the L3 cache

// One side of a product, in any orientation: element (outer, inner) is at outer * outer_step + inner * inner_step.
struct Factor {
    const Element* values;
    Size outer, inner, outer_step, inner_step;

    Size words() const { return round_up(inner, PER_WORD) / PER_WORD; }
    bool has_rows_of_words() const { return inner_step == 1 && inner % PER_WORD == 0 && outer_step % PER_WORD == 0; }
    Factor outers(Size first, Size count) const { return {values + first * outer_step, least(count, outer - first), inner, outer_step, inner_step}; }
    Factor inners(Size first, Size count) const { return {values + first * inner_step, outer, least(count, inner - first), outer_step, inner_step}; }
    Lookahead lookahead() const { return outer_step == 1 ? Lookahead(values, inner, inner_step, outer) : Lookahead(values, outer, outer_step, inner); }

    // Copies into panels of WIDTH outer indices, [panels, words, WIDTH], with zeros up to a whole vector.
    template <Size WIDTH>
    void pack(Word* panels) const {
        const Size words = this->words();
        if (outer_step == 1) {
            for (Size word = 0; word < words; word++) {
                const Element* from = values + word * PER_WORD * inner_step;
                Lookahead(from + 16 * inner_step, PER_WORD, inner_step, outer).fetch_all();
                for (Size o = 0; o < outer; o += LANES) {
                    Bits bits = (Bits)load(from + o, outer - o);
                    if (PER_WORD == 2) bits = bits >> 16 | (2 * word + 1 < inner ? (Bits)load(from + inner_step + o, outer - o) : Bits{});
                    write_lanes(panels + (o / WIDTH * words + word) * WIDTH + o % WIDTH, bits, LANES);
                }
            }
            return;
        }
        for (Size first = 0; first < outer; first += LANES) {
            Word* to = panels + first / WIDTH * WIDTH * words + first % WIDTH;
            Size word = 0;
            for (; first + LANES <= outer && outer_step % PER_WORD == 0 && word + LANES <= inner / PER_WORD; word += LANES) {
                const Element* from = values + first * outer_step + word * PER_WORD;
                for (Size o = LANES; o < 2 * LANES; o++) prefetch(from + o * outer_step);
                transpose(to + word * WIDTH, WIDTH, (const Word*)from, outer_step / PER_WORD);
            }
            for (; word < words; word++) {
                memset(to + word * WIDTH, 0, LANES * sizeof(Word));
                for (Size o = 0; o < least(LANES, outer - first); o++)
                    memcpy(to + word * WIDTH + o, values + (first + o) * outer_step + word * PER_WORD, least(PER_WORD, inner - word * PER_WORD) * sizeof(Element));
            }
        }
    }
};

// Where sums go. They are added to `addends` if there are any, and rounded into `out` or else stored in `totals`.
struct Result {
    Element* out;
    float* totals;
    const float* addends;
    Size stride;
    bool transposed;

    Size at(Size row, Size column) const { return transposed ? column * stride + row : row * stride + column; }
    Lookahead lookahead(Size corner, Size rows, Size columns) const {
        if (transposed) std::swap(rows, columns);
        return totals ? Lookahead(totals + corner, rows, stride, columns) : Lookahead(out + corner, rows, stride, columns);
    }

    // `sums` is [GROUP, STRIP].
    void write(Size corner, const float* sums, Size rows, Size columns) const {
        alignas(LINE) float turned[STRIP * GROUP];
        Size width = STRIP;
        if (transposed) {
            for (Size r = 0; r < rows; r += LANES)
                for (Size c = 0; c < columns; c += LANES) transpose(turned + c * GROUP + r, GROUP, sums + r * STRIP + c, STRIP);
            std::swap(rows, columns), sums = turned, width = GROUP;
        }
        const Result to = *this;  // so that the stores cannot be taken to change it
        for (Size r = 0; r < rows; r++)
            for (Size c = 0, at = corner + r * to.stride; c < columns; c += LANES, at += LANES) {
                Vector sum = load(sums + r * width + c);
                if (to.addends) sum += load(to.addends + at, columns - c);
                if (to.out) store(to.out + at, sum, columns - c);
                else store(to.totals + at, sum, columns - c);
            }
    }
};

static void multiply_block(const Result& result, Size top, const Factor& left, const Factor& right) {
    const Size words = left.words(), strips = round_up(right.outer, STRIP) / STRIP;
    const Size units = round_up(left.outer, GROUPS_IN_UNIT * GROUP) / (GROUPS_IN_UNIT * GROUP);  // in each strip
    const bool in_place = left.has_rows_of_words();
    const Scratch left_memory(in_place ? 0 : round_up(left.outer, LANES) * words);
    const Shares shares(strips * units);
#pragma omp parallel
    {
        Word* left_panels = (Word*)left_memory.values;
        if (!in_place) {
#pragma omp for
            for (Size first = 0; first < left.outer; first += STRIP) left.outers(first, STRIP).pack<LANES>(left_panels + first * words);
        }
        const Scratch strip_memory(STRIP * words);
        Word* panels = (Word*)strip_memory.values;
        Size packed = -1, lines_per_tile = 0;
        Lookahead next_strip;
        shares.take([&](Size unit, Size direction) {
            const Size strip = unit / units, first = unit % units * GROUPS_IN_UNIT * GROUP, width = least(STRIP, right.outer - strip * STRIP);
            if (strip != packed) {
                right.outers((packed = strip) * STRIP, STRIP).pack<PANEL>(panels);
                const Size next = strip + direction;
                next_strip = 0 <= next && next < strips ? right.outers(next * STRIP, STRIP).lookahead() : Lookahead();
                lines_per_tile = least(next_strip.lines() * ROWS_AHEAD / left.outer + 1, 32);
            }
            for (Size group = first; group < least(first + GROUPS_IN_UNIT * GROUP, left.outer); group += GROUP) {
                alignas(LINE) float sums[GROUP * STRIP];
                const Size height = least(GROUP, left.outer - group), corner = result.at(top + group, strip * STRIP);
                Lookahead target = result.lookahead(corner, height, width);
                const Size target_lines = target.lines() * ROWS_AHEAD / GROUP;
                for (Size row = group; row < group + height; row += TILE_ROWS)
                    for (Size column = 0; column < width; column += PANEL) {
                        target.fetch(target_lines), next_strip.fetch(lines_per_tile);
                        Product<Word> product{left_panels + row / LANES * LANES * words + row % LANES, 1, LANES, panels + column * words, PANEL, sums + (row - group) * STRIP + column, STRIP, words};
                        // The tiles of these rows each fetch their part of the rows to come.
                        const Size part = column / PANEL * ROWS_AHEAD;
                        product.ahead = (const char*)(left_panels + (row + LANES + part) * words), product.ahead_step = ROWS_AHEAD * sizeof(Word);
                        if (in_place) {
                            product.a = (const Word*)(left.values + row * left.outer_step), product.a_row = left.outer_step / PER_WORD, product.a_inner = 1;
                            product.ahead = (const char*)(product.a + (TILE_ROWS + part) * product.a_row);
                            if (product.a_row != words) product.ahead_run = words / ROWS_AHEAD + 1, product.ahead_row = product.a_row * sizeof(Word);
                        }
                        product.dispatch(0, 0, left.outer - row, round_up(least(PANEL, width - column), LANES) / LANES);
                    }
                result.write(corner, sums, height, width);
            }
        });
    }
}

// out = a b, or else totals += a b in fp32. Each of a and b has one step of 1, and no size is 0.
KERNEL void matmul(Element* out, float* totals, const Element* a, Size a_row, Size a_inner, const Element* b, Size b_inner, Size b_column, Size rows, Size columns, Size inner) {
    Factor left{a, rows, inner, a_row, a_inner}, right{b, columns, inner, b_column, b_inner};
    const bool transposed = !left.has_rows_of_words() && rows > columns;  // packing the left factor overlaps nothing
    if (transposed) std::swap(left, right);
    const Size parts = round_up(left.words(), MOST_WORDS) / MOST_WORDS, words = round_up((left.words() + parts - 1) / parts, GROUP);
    const Size blocks = round_up(left.outer * words, LEFT_WORDS) / LEFT_WORDS, height = round_up((left.outer + blocks - 1) / blocks, GROUP);
    const Scratch unrounded(out && parts > 1 ? rows * columns : 0);
    float* sums = out && parts > 1 ? unrounded.values : totals;
    for (Size first = 0, length = words * PER_WORD; first < inner; first += length) {
        const Result result{first + length < inner ? nullptr : out, sums, first > 0 ? sums : totals, columns, transposed};
        for (Size top = 0; top < left.outer; top += height) multiply_block(result, top, left.inners(first, length).outers(top, height), right.inners(first, length));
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
            Lookahead(in + QUERIES * heads * head_dim, 1, 0, head_dim).fetch_all();  // for the next tile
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
