// Draws a token from each row of logits. A row's result never depends on its batch.
#pragma once

#include "native/vectors.h"

ENGINE_KERNEL void draw(int64_t* tokens, float* log_probs, const float* logits, const float* temperatures,
                        const double* uniforms, Size rows, Size vocabulary) {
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
