"""Tables: their layout, their columns, and the features that those become."""
