// SwiGLU and its gradient.
#pragma once

#include "native/vectors.h"

// SwiGLU of one row: `width` gates, then as many values.
INLINE void apply_gate(Element* out, const Element* gate_up, Size width) {
    for (Size i = 0; i < width; i += LANES) {
        Vector gate = load(gate_up + i, width - i);
        store(out + i, gate * sigmoid(gate) * load(gate_up + width + i, width - i), width - i);
    }
}

SHARED_KERNEL void swiglu(Element* out, const Element* gate_up, Size rows, Size width) {
#pragma omp parallel for if (rows > 4)
    for (Size row = 0; row < rows; row++) apply_gate(out + row * width, gate_up + 2 * row * width, width);
}

TRAINER_KERNEL void swiglu_backward(Element* grad_gate_up, const Element* grad_out, const Element* gate_up, Size rows,
                                    Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++)
        for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES) {
            const Size at = 2 * row * width + i;
            Vector gate = load(gate_up + at, n), logistic = sigmoid(gate),
                   scaled_grad = load(grad_out + row * width + i, n) * logistic;
            store(grad_gate_up + at, scaled_grad * load(gate_up + at + width, n) * (1.f + gate * (1.f - logistic)), n);
            store(grad_gate_up + at + width, scaled_grad * gate, n);
        }
}
