"""Time series: tables whose rows have an order, cut into windows."""
