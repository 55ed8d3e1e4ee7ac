// The trainer's kernels that take one node's row at a time.
#pragma once

#include "vectors.h"

KERNEL void rms_norm(Element* out, const Element* x, const Element* weight, Size rows, Size width, double eps) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) normalize(out + row * width, x + row * width, weight, width, eps);
}

// The gradients of `normalize`. It adds to `of_weight`.
template <class From>
INLINE void normalize_backward(Element* of_x, float* of_weight, const From* of_out, const Element* x, const Element* weight, Size width, float eps) {
    const float scale = inverse_rms(x, width, eps);
    Vector dots = {};
    for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES) {
        Vector weighted = load(of_out + i, n) * load(x + i, n) * scale;
        store(of_weight + i, load(of_weight + i, n) + weighted, n);
        dots += weighted * load(weight + i, n);
    }
    const float along = sum_of(dots) * scale / width;
    for (Size i = 0, n = width; n > 0; i += LANES, n -= LANES)
        store(of_x + i, (load(of_out + i, n) * load(weight + i, n) - load(x + i, n) * along) * scale, n);
}

// `of_weight` is [parts, width] and zero: each part sums its own rows, so that the order of additions is fixed.
KERNEL void rms_norm_backward(Element* of_x, float* of_weight, const Element* of_out, const Element* x, const Element* weight, Size rows, Size width, Size parts, double eps) {
#pragma omp parallel for
    for (Size part = 0; part < parts; part++)
        for (Size row = rows * part / parts; row < rows * (part + 1) / parts; row++)
            normalize_backward(of_x + row * width, of_weight + part * width, of_out + row * width, x + row * width, weight, width, eps);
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
