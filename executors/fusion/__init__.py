"""What the generating executors share: regions, the loop IR and its schedules.

A scheduler never gets a region that it cannot run, because `partition` adds a root to a loop nest only by
lowering it there. A kernel that meets a bad index or an integer division by zero reads element 0 instead and
reports the fault; the function then runs eagerly, which raises torch's own error.
"""
