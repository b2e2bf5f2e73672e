"""What the generating executors share: regions, the loop IR and its schedules."""
