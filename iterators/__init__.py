"""Internal: running a plan. The public names are those that `feedline` exports."""
