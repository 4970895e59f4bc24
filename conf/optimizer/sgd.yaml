# Stochastic gradient descent with momentum; weight_decay is an L2 penalty
name: sgd
lr: 0.05
