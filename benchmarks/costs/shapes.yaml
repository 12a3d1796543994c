# Times every candidate that the cost model can score, for fit.py.
name: shapes
model: {python: "shapes.py:Shapes"}
inputs:
  x: {dtype: float32, shape: [2000000]}
autotune: {effort: exhaustive, top_k: 10000, discard_unpredicted: true}
passes: {disable: [winograd]}
