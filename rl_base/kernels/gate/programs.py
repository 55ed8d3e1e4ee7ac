"""SwiGLU and its gradient in Triton."""

import triton
import triton.language as tl


@triton.jit
def swiglu(output, gate_up, WIDTH: tl.constexpr, LANES: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gates, real = gate_up + 2 * row * WIDTH + columns, columns < WIDTH
    gate, up = tl.load(gates, mask=real).to(tl.float32), tl.load(gates + WIDTH, mask=real).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=real)


@triton.jit
def swiglu_backward(grad_gate_up, grad_output, gate_up, WIDTH: tl.constexpr, LANES: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    gates, real = 2 * row * WIDTH + columns, columns < WIDTH
    gate = tl.load(gate_up + gates, mask=real).to(tl.float32)
    up, sigmoid = tl.load(gate_up + gates + WIDTH, mask=real).to(tl.float32), tl.sigmoid(gate)
    scaled_grad = tl.load(grad_output + row * WIDTH + columns, mask=real).to(tl.float32) * sigmoid
    tl.store(grad_gate_up + gates, scaled_grad * up * (1 + gate * (1 - sigmoid)), mask=real)
    tl.store(grad_gate_up + gates + WIDTH, scaled_grad * gate, mask=real)
