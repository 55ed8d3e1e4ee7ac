// Attention over a paged KV cache. A token's result never depends on its batch.
#pragma once

#include "native/tiles.h"
#include "paged_attention/cache.h"

// Neighbouring tokens that see the same block: siblings on their prompt, or a prefill's tokens.
struct Visit {
    Size first, count, position, slots, offset;
};

// Lists the blocks that tokens [begin, end) see, in the order of their positions, each once for all who share it.
static Size plan_visits(Visit* visits, const Paged& cache, Size begin, Size end, Size context, Size kv_head) {
    Size count = 0;
    for (Size position = 0; position < context; position += cache.block_size)
        for (Size token = begin; token < end; token++) {
            const Size slots = least(cache.positions[token] + 1 - position, cache.block_size);
            if (slots <= 0) continue;
            const Size offset = cache.offset(token, position, kv_head);
            Visit* last = count ? visits + count - 1 : nullptr;
            if (last && last->offset == offset && last->position == position &&
                last->first + last->count == token - begin)
                last->count++, last->slots = most(last->slots, slots);
            else visits[count++] = {token - begin, 1, position, slots, offset};
        }
    return count;
}

static void attend(Element* out, const Element* query, const Paged& cache, Size begin, Size end, Size kv_head) {
    const Size group = cache.heads / cache.kv_heads, rows = (end - begin) * group, head_dim = cache.head_dim;
    const Size width = round_up(head_dim, LANES), block_size = cache.block_size;
    Size context = 0;
    for (Size token = begin; token < end; token++)
        context = most(context, round_up(cache.positions[token] + 1, block_size));
    const Size stride = context | 16;  // never a power of two, whose rows would evict each other
    Scratch queries(rows * head_dim), scores(rows * stride), sums(rows * width), totals(rows),
        padded(block_size * width);
    Scratch visit_memory((end - begin) * context / block_size * sizeof(Visit) / sizeof(float));
    Visit* visits = (Visit*)visit_memory.values;
    const Size visit_count = plan_visits(visits, cache, begin, end, context, kv_head);
    auto place = [&](Size row) {
        return ((begin + row / group) * cache.heads + kv_head * group + row % group) * head_dim;
    };

    // Keys and then values come from memory, so they are asked for two blocks before their turn.
    auto block_after = [&](Size turn) {
        turn = least(turn + 2, 2 * visit_count - 1);
        return turn < visit_count ? cache.keys + visits[turn].offset : cache.values + visits[turn - visit_count].offset;
    };

    for (Size row = 0; row < rows; row++) convert(queries + row * head_dim, query + place(row), head_dim);
    for (Size i = 0; i < visit_count; i++) {
        const Visit& visit = visits[i];
        const Size row = visit.first * group;
        Product<Element> product{queries + row * head_dim,
                                 head_dim,
                                 1,
                                 cache.keys + visit.offset,
                                 block_size,
                                 scores + row * stride + visit.position,
                                 stride,
                                 head_dim};
        product.ahead = (const char*)block_after(i), product.ahead_step = block_size * sizeof(Element);
        product.run(visit.count * group, round_up(visit.slots, LANES) / LANES);
    }
    const float scale = 1 / sqrtf(head_dim);
    for (Size row = 0; row < rows; row++) {
        float* weights = scores + row * stride;
        const Size length = cache.positions[begin + row / group] + 1;
        const float peak = largest_of(weights, length);
        Vector total = {};
        for (Size i = 0; i < round_up(length, block_size); i += LANES) {
            Vector weight = i < length ? exponential((load_scores(weights + i, length - i) - peak) * scale) : Vector{};
            store(weights + i, weight);
            total += weight;
        }
        totals[row] = sum_of(total);
    }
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
        Lookahead(block_after(visit_count + i), 1, 0, block_size * head_dim).fetch_all();
        Product<Element>{scores + row * stride + visit.position,
                         stride,
                         1,
                         values,
                         width,
                         sums + row * width,
                         width,
                         visit.slots,
                         visit.position > 0}
            .run(visit.count * group, width / LANES);
    }
    for (Size row = 0; row < rows; row++)
        for (Size d = 0; d < head_dim; d += LANES)
            store(out + place(row) + d, load(sums + row * width + d) / totals[row], head_dim - d);
}

ENGINE_KERNEL void paged_attention(Element* out, const Element* query, Element* keys, Element* values,
                                   const int32_t* positions, const int32_t* sequences, const int32_t* block_table,
                                   Size tokens, Size table_width, Size heads, Size kv_heads, Size head_dim,
                                   Size block_size) {
    const Paged cache{keys,        values, positions, sequences, block_table, tokens,
                      table_width, heads,  kv_heads,  head_dim,  block_size};
    const Size span = most(1, least(16, tokens * kv_heads / (4 * omp_get_max_threads())));
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size begin = 0; begin < tokens; begin += span)
        for (Size kv_head = 0; kv_head < kv_heads; kv_head++)
            attend(out, query, cache, begin, least(begin + span, tokens), kv_head);
}
