# Adam; weight_decay is an L2 penalty
name: adam
