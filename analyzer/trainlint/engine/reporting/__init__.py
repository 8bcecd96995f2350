"""From the rules' findings to a report."""
