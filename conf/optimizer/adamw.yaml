# Adam with decoupled weight decay
name: adamw
weight_decay: 0.1
