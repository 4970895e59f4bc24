# No gradient tracking
enabled: false
