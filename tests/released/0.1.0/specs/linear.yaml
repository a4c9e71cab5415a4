kernels:
  - name: linear
    for: {T: [f16], "(F, Y)": [[relu, f32], [tanh, f16]]}
    inputs: {x: "T[m, k]", w: "T[n, k]", alpha: "f32 = 1"}
    let: {v: "matmul(x, w)"}
    outputs: {y: "Y[m, n] = F(alpha * v)"}
    defaults: {k: 128}
    sizes: [{m: 256, n: 128, repeat: 12}]
    schedules: [{tile: 128x128x64, stages: [3, 4], target: sm_90a}]
