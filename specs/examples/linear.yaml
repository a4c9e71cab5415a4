# YAML is a second spelling of the language, for programs that write specs.
kernels:
  - name: linear_relu
    for: {T: [f16, bf16]}
    inputs: {x: "T[m, k]", w: "T[n, k]", bias: "T[n]", alpha: "f32 = 1"}
    let: {v: "matmul(x, w)"}
    outputs: {y: "T[m, n] = relu(alpha * v + bias)"}
    sizes: [{m: 4096, n: 1024, k: 1024, repeat: 12}]
    schedules: [{tile: 128x128x64, stages: [3, 4], target: sm_90a}]

  # 4-bit weights, with a scale for each 128 of them along k.
  - name: linear_int4
    inputs:
      x: f16[m, (kg, ki)]
      w: s4[n, (kg, ki)]
      scale: f16[n, kg]
    outputs:
      y: f16[m, n] = matmul(x, f16(w * scale))
    defaults: {ki: 128}
    sizes:
      - {m: 1, n: 4096, kg: 32}
