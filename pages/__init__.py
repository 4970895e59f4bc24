"""What people look at: the report, the figures of sweeps and trained models, and tables."""
