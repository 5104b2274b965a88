"""From a fit to an answer that can be trusted: problems, global search and uncertainty."""
