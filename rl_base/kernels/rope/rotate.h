// RoPE of one head, for the engine and the trainer.
#pragma once

#include "native/vectors.h"

// Rotary embedding of a head's first `rotary_dim` dimensions; the whole head is multiplied by `scale`.
// `rotation` is cosines then sines; direction -1 undoes it.
template <class To, class From>
INLINE void rotate(To* to, const From* from, const float* rotation, Size rotary_dim, Size head_dim, float direction,
                   float scale) {
    for (Size half = rotary_dim / 2, i = 0; i < half; i += LANES) {
        Vector first = load(from + i, half - i), second = load(from + half + i, half - i);
        Vector cos = load(rotation + i, half - i), sin = load(rotation + half + i, half - i) * direction;
        store(to + i, (first * cos - second * sin) * scale, half - i);
        store(to + half + i, (second * cos + first * sin) * scale, half - i);
    }
    for (Size i = rotary_dim; i < head_dim; i += LANES)
        store(to + i, load(from + i, head_dim - i) * scale, head_dim - i);
}
