"""`Problem`: a differential equation with its data, as a loss that can predict and plot."""
