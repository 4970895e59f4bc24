# Four times the points, and a close look at up to 200 steps
points: 990
probes: 200
