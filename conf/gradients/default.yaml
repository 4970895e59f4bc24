# Norms of every step, and 20 histograms a run
enabled: true
