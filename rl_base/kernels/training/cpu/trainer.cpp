// The trainer's kernels and their gradients, as one library; reference.py says what each computes.
#include "attention.h"
#include "products.h"
#include "rows.h"
