"""From a trace to a graph. The two tables of rules also tell the tracer which functions compile."""
