// How a kernel is declared. signatures.py reads these declarations, and checks every call from Python against them.
//
// A parameter is a Size, a double, or a pointer to a contiguous tensor of Element, Word, float, double, int32_t or
// int64_t. A kernel returns void or Size.
#pragma once

#define OPTIONAL  // before a pointer that may be null
#define STRIDED   // before a pointer to a tensor that need not be contiguous

// Engine and trainer each have a library, so that neither waits while the other's kernels compile.
#define SHARED_KERNEL extern "C" __attribute__((visibility("default")))
#ifdef ENGINE_LIBRARY
#define ENGINE_KERNEL SHARED_KERNEL
#define TRAINER_KERNEL static inline  // which the compiler drops
#else
#define ENGINE_KERNEL static inline
#define TRAINER_KERNEL SHARED_KERNEL
#endif
