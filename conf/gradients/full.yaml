# As many points and histograms as TensorBoard shows
points: 990
histograms: 490
