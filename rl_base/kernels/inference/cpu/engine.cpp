// The engine's kernels; reference.py says what each computes. A token's result never depends on its batch.
#include "vectors.h"

KERNEL Size panel_width() { return PANEL; }

// A matrix is stored as panels of PANEL outputs: [panels, words, PANEL]. A row of inputs is `words` long.
KERNEL void write_rows(Word* panels, const Word* rows, Size first, Size count, Size words) {
#pragma omp parallel for
    for (Size panel = first / PANEL; panel <= (first + count - 1) / PANEL; panel++) {
        Size begin = most(first, panel * PANEL), end = least(first + count, (panel + 1) * PANEL);
        for (Size start = 0; start < words; start += 32)
            for (Size row = begin; row < end; row++)
                for (Size k = start; k < least(start + 32, words); k++)
                    panels[(panel * words + k) * PANEL + row % PANEL] = rows[(row - first) * words + k];
    }
}

KERNEL void linear(Element* out, const Word* x, const Word* panels, Size rows, Size outputs, Size words) {
    const Size tiles = round_up(rows, TILE_ROWS) / TILE_ROWS, panel_count = round_up(outputs, PANEL) / PANEL;
    const Size band = most(96 * 1024 / (words * TILE_ROWS), 64 / TILE_ROWS);  // tiles that stay in the L2 cache
    for (Size first = 0; first < tiles; first += band) {
        const Size count = least(band, tiles - first), share = least(PANEL * sizeof(Word) / count, LINE);
        const Shares shares(panel_count);
#pragma omp parallel
        shares.take([&](Size panel, Size direction) {
            alignas(LINE) float sums[TILE_ROWS * PANEL];
            const Word* weights = panels + panel * words * PANEL;
            const Size width = least(PANEL, outputs - panel * PANEL);
            for (Size tile = 0; tile < count; tile++) {
                const Size row = (first + tile) * TILE_ROWS, height = least(TILE_ROWS, rows - row);
                Element* corner = out + row * outputs + panel * PANEL;
                Lookahead(corner, height, outputs, width).fetch_all();
                Product<Word> product{x + row * words, words, 1, weights, PANEL, sums, PANEL, words};
                // Each tile fetches its share of the next panel, so memory and arithmetic overlap.
                product.ahead = (const char*)(weights + direction * words * PANEL) + tile * share * words;
                product.ahead_step = share;
                product.dispatch(0, 0, height, TILE_VECTORS);
                for (Size r = 0; r < height; r++) convert(corner + r * outputs, sums + r * PANEL, width);
            }
        });
    }
}

INLINE void add_to(Element* x, const Element* addend, Size width) {
    for (Size i = 0; i < width; i += LANES) store(x + i, load(x + i, width - i) + load(addend + i, width - i), width - i);
}

KERNEL void add_rms_norm(Element* out, Element* residual, const Element* update, const Element* weight, Size rows, Size width, double eps) {
#pragma omp parallel for if (rows > 16)
    for (Size row = 0; row < rows; row++) {
        Element* x = residual + row * width;
        if (update) add_to(x, update + row * width, width);
        normalize(out + row * width, x, weight, width, eps);
    }
}

KERNEL void swiglu(Element* out, const Element* gate_up, Size rows, Size width) {
#pragma omp parallel for if (rows > 4)
    for (Size row = 0; row < rows; row++) apply_gate(out + row * width, gate_up + 2 * row * width, width);
}

struct Paged {
    Element *keys, *values;
    const int32_t *positions, *sequences, *block_table;
    Size tokens, table_width, heads, kv_heads, head_dim, block_size;

    // Where the keys or values of one head start, in the block that holds `position` of the token's sequence.
    Size offset(Size token, Size position, Size kv_head) const {
        const Size block = block_table[sequences[token] * table_width + position / block_size];
        return (block * kv_heads + kv_head) * block_size * head_dim;
    }
};
#define PAGED_PARAMETERS                                                                                          \
    Element *keys, Element *values, const int32_t *positions, const int32_t *sequences, const int32_t *block_table, \
        Size tokens, Size table_width, Size heads, Size kv_heads, Size head_dim, Size block_size
#define PAGED_ARGUMENTS keys, values, positions, sequences, block_table, tokens, table_width, heads, kv_heads, head_dim, block_size

KERNEL void rope_and_cache(Element* query, const Element* qkv, const Element* qk_norm, double eps, const float* rotations, Size rotary_dim, PAGED_PARAMETERS) {
    const Paged cache{PAGED_ARGUMENTS};
#pragma omp parallel if (tokens > 8)
    {
        Scratch head(2 * head_dim);
        Element* key = (Element*)(head + head_dim);
#pragma omp for
        for (Size token = 0; token < tokens; token++) {
            const Size position = positions[token], slot = position % block_size;
            for (Size h = 0; h < heads + kv_heads; h++) {
                const Element* in = qkv + (token * (heads + 2 * kv_heads) + h) * head_dim;
                const bool is_key = h >= heads;
                if (qk_norm) normalize(head.values, in, qk_norm + is_key * head_dim, head_dim, eps);
                else convert(head.values, in, head_dim);
                rotate(is_key ? key : query + (token * heads + h) * head_dim, head.values, rotations + position * rotary_dim, rotary_dim, head_dim, 1, 1);
                if (!is_key) continue;
                const Size offset = cache.offset(token, position, h - heads);
                for (Size d = 0; d < head_dim; d++) memcpy(keys + offset + d * block_size + slot, key + d, sizeof(Element));
                memcpy(values + offset + slot * head_dim, in + kv_heads * head_dim, head_dim * sizeof(Element));
            }
        }
    }
}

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
            if (last && last->offset == offset && last->position == position && last->first + last->count == token - begin)
                last->count++, last->slots = most(last->slots, slots);
            else
                visits[count++] = {token - begin, 1, position, slots, offset};
        }
    return count;
}

static void attend(Element* out, const Element* query, const Paged& cache, Size begin, Size end, Size kv_head) {
    const Size group = cache.heads / cache.kv_heads, rows = (end - begin) * group, head_dim = cache.head_dim;
    const Size width = round_up(head_dim, LANES), block_size = cache.block_size;
    Size context = 0;
    for (Size token = begin; token < end; token++) context = most(context, round_up(cache.positions[token] + 1, block_size));
    const Size stride = context | 16;  // never a power of two, whose rows would evict each other
    Scratch queries(rows * head_dim), scores(rows * stride), sums(rows * width), totals(rows), padded(block_size * width);
    Scratch visit_memory((end - begin) * context / block_size * sizeof(Visit) / sizeof(float));
    Visit* visits = (Visit*)visit_memory.values;
    const Size visit_count = plan_visits(visits, cache, begin, end, context, kv_head);
    auto place = [&](Size row) { return ((begin + row / group) * cache.heads + kv_head * group + row % group) * head_dim; };

    // Keys and then values come from memory, so they are asked for two blocks before their turn.
    auto block_after = [&](Size turn) {
        turn = least(turn + 2, 2 * visit_count - 1);
        return turn < visit_count ? cache.keys + visits[turn].offset : cache.values + visits[turn - visit_count].offset;
    };

    for (Size row = 0; row < rows; row++) convert(queries + row * head_dim, query + place(row), head_dim);
    for (Size i = 0; i < visit_count; i++) {
        const Visit& visit = visits[i];
        const Size row = visit.first * group;
        Product<Element> product{queries + row * head_dim, head_dim, 1, cache.keys + visit.offset, block_size, scores + row * stride + visit.position, stride, head_dim};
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
        Product<Element>{scores + row * stride + visit.position, stride, 1, values, width, sums + row * width, width, visit.slots, visit.position > 0}
            .run(visit.count * group, width / LANES);
    }
    for (Size row = 0; row < rows; row++)
        for (Size d = 0; d < head_dim; d += LANES) store(out + place(row) + d, load(sums + row * width + d) / totals[row], head_dim - d);
}

KERNEL void attention(Element* out, const Element* query, PAGED_PARAMETERS) {
    const Paged cache{PAGED_ARGUMENTS};
    const Size span = most(1, least(16, tokens * kv_heads / (4 * omp_get_max_threads())));
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size begin = 0; begin < tokens; begin += span)
        for (Size kv_head = 0; kv_head < kv_heads; kv_head++) attend(out, query, cache, begin, least(begin + span, tokens), kv_head);
}

// One row of the table that `CpuKernels.fuse` makes.
struct DenseLayer {
    const Element *attention_norm, *qkv_bias, *qk_norm, *mlp_norm;
    const Word *qkv, *attention_output, *gate_up, *down;
    const float* rotations;
    Size rotary_dim;
};

// `keys` and `values` are tables of each layer's blocks here. `update` ends as what the last layer adds to `residual`.
KERNEL void dense_layers(Element* residual, Element* update, const DenseLayer* layers, Size count, Size hidden, Size ffn, double eps, PAGED_PARAMETERS) {
    Element **all_keys = (Element**)keys, **all_values = (Element**)values;
    const Size attended = heads * head_dim, qkv = attended + 2 * kv_heads * head_dim;
    const Scratch wide_memory(tokens * most(qkv, 2 * ffn) / PER_WORD), narrow_memory(tokens * most(most(hidden, attended), ffn) / PER_WORD);
    Element *wide = (Element*)wide_memory.values, *narrow = (Element*)narrow_memory.values;
    for (Size index = 0; index < count; index++) {
        const DenseLayer& layer = layers[index];
        keys = all_keys[index], values = all_values[index];
        add_rms_norm(narrow, residual, index ? update : nullptr, layer.attention_norm, tokens, hidden, eps);
        linear(wide, (Word*)narrow, layer.qkv, tokens, qkv, hidden / PER_WORD);
        if (layer.qkv_bias) {
#pragma omp parallel for
            for (Size token = 0; token < tokens; token++) add_to(wide + token * qkv, layer.qkv_bias, qkv);
        }
        rope_and_cache(narrow, wide, layer.qk_norm, eps, layer.rotations, layer.rotary_dim, PAGED_ARGUMENTS);
        attention(wide, narrow, PAGED_ARGUMENTS);
        linear(update, (Word*)wide, layer.attention_output, tokens, hidden, attended / PER_WORD);
        add_rms_norm(narrow, residual, update, layer.mlp_norm, tokens, hidden, eps);
        linear(wide, (Word*)narrow, layer.gate_up, tokens, 2 * ffn, hidden / PER_WORD);
        swiglu(narrow, wide, tokens, ffn);
        linear(update, (Word*)narrow, layer.down, tokens, hidden, ffn / PER_WORD);
    }
}

KERNEL void draw(int64_t* tokens, float* log_probs, const float* logits, const float* temperatures, const double* uniforms, Size rows, Size vocabulary) {
    constexpr Size CHUNK = 256;
    const Size chunks = round_up(vocabulary, CHUNK) / CHUNK;
#pragma omp parallel for if (rows > 1)
    for (Size row = 0; row < rows; row++) {
        const float* x = logits + row * vocabulary;
        const float peak = largest_of(x, vocabulary), scale = temperatures[row] ? 1 / temperatures[row] : 1;
        auto weights = [&](Size i) { return exponential((load_scores(x + i, vocabulary - i) - peak) * scale); };
        Scratch masses(chunks);
        double total = 0;
        for (Size chunk = 0; chunk < chunks; chunk++) {
            Vector mass = {};
            for (Size i = chunk * CHUNK; i < least((chunk + 1) * CHUNK, vocabulary); i += LANES) mass += weights(i);
            total += masses[chunk] = sum_of(mass);
        }
        Size token = 0;
        if (temperatures[row] == 0) {
            while (token < vocabulary - 1 && x[token] != peak) token++;
        } else {
            // Rounding may leave a little over at the end, which then goes to the last id that has any mass.
            double rest = uniforms[row] * total, before = rest;
            Size chosen = 0;
            for (Size chunk = 0; chunk < chunks && rest >= 0; rest -= masses[chunk++])
                if (masses[chunk] > 0) chosen = chunk, before = rest;
            for (Size i = chosen * CHUNK; i < least((chosen + 1) * CHUNK, vocabulary) && before >= 0; i += LANES) {
                const Vector mass = weights(i);
                for (int lane = 0; lane < LANES && before >= 0; before -= mass[lane++])
                    if (mass[lane] > 0) token = i + lane;
            }
        }
        tokens[row] = token;
        log_probs[row] = (x[token] - peak) * scale - log(total);
    }
}
