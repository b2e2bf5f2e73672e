"""Programs written out to run elsewhere: repro scripts, shrunk faults and exports."""
