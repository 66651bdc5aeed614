# The paper: Lab and texton histograms on Felzenszwalb superpixels, five terms, weights by §4.2.
name: paper
elements:
  kind: felzenszwalb
terms: [appearance, shape, location, distance, angle]
given_weights: normalised
emphasis:
  appearance: 5  # chosen on validation: at equal scales, annealing undoes a good start
# The paper stops at given graphs. Comparing graphs takes these terms too, and learned weights.
inferred_terms: [unary, boundary, bias, part, count, cooccurrence, adjacency]
refine: false
given_schedule:
  steps: 48
  first_acceptance: 0.9
  last_acceptance: 0.1
  descent: 0.875
