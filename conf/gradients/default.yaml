# Norms of every step, a close look at up to 20 steps, and a diagnosis
enabled: true
