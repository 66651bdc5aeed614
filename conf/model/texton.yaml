# The paper's features, with added terms and learned weights. Downloads nothing.
name: texton
stride: 2
crf_unary: true
terms: [appearance, shape, location, distance, angle, unary, boundary, bias, size]
given_terms: [contact, coherence]
inferred_terms: [evidence, part, count, cooccurrence, adjacency]
inferred_schedule:
  steps: 16
