model: {name: tiny}
matrix: {steps: 3}
acceptance:
  cross_topology: {loss_max_abs: 0.25}
