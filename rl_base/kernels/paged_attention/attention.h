// Attention over a paged KV cache. A token's result never depends on its batch.
#pragma once

#include "native/tiles.h"
#include "paged_attention/cache.h"

// What reference.py takes beside the queries and the cache.
struct AttentionOptions {
    Size window;  // 0 is none
    float scale;
    const Element *sinks, *gates;
    Size gate_token_stride, gate_head_stride;

    Size oldest_seen_from(Size position) const { return window ? most(position + 1 - window, 0) : 0; }
};

// Neighbouring tokens that see the same block: siblings on their prompt, or a prefill's tokens.
struct Visit {
    Size first, count, position, slots, offset;
};

// Lists the blocks that tokens [begin, end) see, in the order of their positions, each once for all who share it.
static Size plan_visits(Visit* visits, const Paged& cache, const AttentionOptions& options, Size begin, Size end,
                        Size origin, Size context, Size kv_head) {
    Size count = 0;
    for (Size position = origin; position < context; position += cache.block_size)
        for (Size token = begin; token < end; token++) {
            const Size slots = least(cache.positions[token] + 1 - position, cache.block_size);
            if (slots <= 0 || position + slots <= options.oldest_seen_from(cache.positions[token])) continue;
            const Size offset = cache.offset(token, position, kv_head);
            Visit* last = count ? visits + count - 1 : nullptr;
            if (last && last->offset == offset && last->position == position &&
                last->first + last->count == token - begin)
                last->count++, last->slots = most(last->slots, slots);
            else visits[count++] = {token - begin, 1, position, slots, offset};
        }
    return count;
}

// Multiplies by the visits' keys and then by their values, while later blocks arrive from memory. Each tile of rows
// asks for one more block, so those that many tokens share gain a lead for those that they do not.
class BlockProducts {
    static constexpr Size MOST_LEAD = 1 << 17;  // elements, which stay in the L2 cache
    const Paged& cache;
    const Visit* visits;
    Size count, turn = 0, asked = 0;

    const Element* block(Size index) const {
        return index < count ? cache.keys + visits[index].offset : cache.values + visits[index - count].offset;
    }

public:
    BlockProducts(const Paged& cache, const Visit* visits, Size count) : cache(cache), visits(visits), count(count) {
        while (count && asked < 2) Lookahead(block(asked++), 1, 0, cache.block_size * cache.head_dim).fetch_all();
    }

    void run(Product<Element, true> product, Size rows, Size vectors) {
        for (; rows > 0; rows -= TILE_ROWS) {
            const bool asks = asked < 2 * count && (asked - turn) * cache.block_size * cache.head_dim <= MOST_LEAD;
            product.to_next_b = asks ? block(asked++) - block(turn) : 0;
            product.run(least(rows, TILE_ROWS), vectors);
            product.a += TILE_ROWS * product.a_row, product.c += TILE_ROWS * product.c_row;
        }
        turn++;
    }
};

// Turns the scores of slots [skipped, length) into weights, zeroes the rest up to `end`, and returns what divides them.
INLINE float weigh(float* weights, Size skipped, Size length, Size end, float scale, const Element* sink) {
    for (Size i = 0; i < skipped; i++) weights[i] = -INFINITY;
    const float peak = largest_of(weights, length);
    Vector total = {};
    for (Size i = 0; i < end; i += LANES) {
        Vector weight = i < length ? exponential((load_scores(weights + i, length - i) - peak) * scale) : Vector{};
        store(weights + i, weight);
        total += weight;
    }
    return sink ? sum_of(total) + exponential(load(sink, 1) - peak * scale)[0] : sum_of(total);
}

static void attend(Element* out, const Element* query, const Paged& cache, const AttentionOptions& options, Size begin,
                   Size end, Size kv_head) {
    const Size group = cache.heads / cache.kv_heads, rows = (end - begin) * group, head_dim = cache.head_dim;
    const Size width = round_up(head_dim, LANES), block_size = cache.block_size;
    Size origin = INT64_MAX, context = 0;  // each row of scores covers the positions between them
    for (Size token = begin; token < end; token++) {
        origin = least(origin, options.oldest_seen_from(cache.positions[token]) / block_size * block_size);
        context = most(context, round_up(cache.positions[token] + 1, block_size));
    }
    const Size stride = (context - origin) | 16;  // never a power of two, whose rows would evict each other
    Scratch queries(rows * head_dim), scores(rows * stride), sums(rows * width), totals(rows),
        padded(block_size * width);
    Scratch visit_memory((end - begin) * (context - origin) / block_size * sizeof(Visit) / sizeof(float));
    Visit* visits = (Visit*)visit_memory.values;
    const Size visit_count = plan_visits(visits, cache, options, begin, end, origin, context, kv_head);
    auto token_of = [&](Size row) { return begin + row / group; };
    auto head_of = [&](Size row) { return kv_head * group + row % group; };
    auto place = [&](Size row) { return (token_of(row) * cache.heads + head_of(row)) * head_dim; };

    BlockProducts products(cache, visits, visit_count);
    for (Size row = 0; row < rows; row++) convert(queries + row * head_dim, query + place(row), head_dim);
    for (Size i = 0; i < visit_count; i++) {
        const Visit& visit = visits[i];
        const Size row = visit.first * group;
        float* own_scores = scores + row * stride + (visit.position - origin);
        const Element* keys = cache.keys + visit.offset;
        products.run({queries + row * head_dim, head_dim, 1, keys, block_size, own_scores, stride, head_dim},
                     visit.count * group, round_up(visit.slots, LANES) / LANES);
    }
    for (Size row = 0; row < rows; row++) {
        const Size position = cache.positions[token_of(row)], oldest = options.oldest_seen_from(position);
        const Size skipped = oldest % block_size, first = oldest - skipped, length = position + 1 - first;
        totals[row] = weigh(scores + row * stride + (first - origin), skipped, length, round_up(length, block_size),
                            options.scale, options.sinks ? options.sinks + head_of(row) : nullptr);
    }
    memset(sums, 0, rows * width * sizeof(float));
    for (Size i = 0; i < visit_count; i++) {
        const Visit& visit = visits[i];
        const Size row = visit.first * group;
        const Element* values = cache.values + visit.offset;
        if (width != head_dim) {  // whole vectors would read past the block
            memset(padded, 0, block_size * width * sizeof(Element));
            for (Size slot = 0; slot < visit.slots; slot++)
                memcpy((Element*)padded.values + slot * width, values + slot * head_dim, head_dim * sizeof(Element));
            values = (Element*)padded.values;
        }
        const float* weights = scores + row * stride + (visit.position - origin);
        products.run({weights, stride, 1, values, width, sums + row * width, width, visit.slots, true},
                     visit.count * group, width / LANES);
    }
    for (Size row = 0; row < rows; row++) {
        const Size gate = token_of(row) * options.gate_token_stride + head_of(row) * options.gate_head_stride;
        for (Size d = 0; d < head_dim; d += LANES) {
            Vector attended = load(sums + row * width + d) / totals[row];
            if (options.gates) attended *= sigmoid(load(options.gates + gate + d, head_dim - d));
            store(out + place(row) + d, attended, head_dim - d);
        }
    }
}

// Tokens attend together only while their windows start near each other, so that the work follows the window.
static void attend_in_runs(Element* out, const Element* query, const Paged& cache, const AttentionOptions& options,
                           Size begin, Size end, Size kv_head) {
    constexpr Size NEAR = 64;
    auto oldest = [&](Size token) { return options.oldest_seen_from(cache.positions[token]); };
    for (Size next = begin; begin < end; begin = next) {
        while (next < end && llabs(oldest(next) - oldest(begin)) <= NEAR) next++;
        attend(out, query, cache, options, begin, next, kv_head);
    }
}

// A `window` of 0 is none, and a `scale` of 0 is 1 / sqrt(head_dim).
ENGINE_KERNEL void paged_attention(Element* out, const Element* query, Size window, double scale,
                                   OPTIONAL const Element* sinks, OPTIONAL STRIDED const Element* gates,
                                   Size gate_token_stride, Size gate_head_stride, Element* keys, Element* values,
                                   const int32_t* positions, const int32_t* sequences, const int32_t* block_table,
                                   Size tokens, Size table_width, Size heads, Size kv_heads, Size head_dim,
                                   Size block_size) {
    const Paged cache{keys,        values, positions, sequences, block_table, tokens,
                      table_width, heads,  kv_heads,  head_dim,  block_size};
    const AttentionOptions options{
        window, scale ? (float)scale : 1 / sqrtf(head_dim), sinks, gates, gate_token_stride, gate_head_stride};
    const Size span = most(1, least(16, tokens * kv_heads / (4 * omp_get_max_threads())));
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size begin = 0; begin < tokens; begin += span)
        for (Size kv_head = 0; kv_head < kv_heads; kv_head++)
            attend_in_runs(out, query, cache, options, begin, least(begin + span, tokens), kv_head);
}
