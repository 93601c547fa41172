"""What users see: the command, the report, the plot and the pytest plugin."""
